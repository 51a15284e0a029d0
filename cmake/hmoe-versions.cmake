# The oldest backends that hmoe works with. The build and the installed package both read them here.

# nvcc has C++20 from 12.0 on, but 12.0 and 12.2 fail on hmoe's. <hmoe/version.hpp> checks the same number.
set(hmoe_least_cuda 12.4)
# The oldest that has been tested.
set(hmoe_least_ucx 1.13)
# For ncclCommSplit.
set(hmoe_least_nccl 2.18)
