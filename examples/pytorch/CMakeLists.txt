cmake_minimum_required(VERSION 3.22...3.30)
project(hmoe_torch LANGUAGES CXX)

# PyTorch brings the process group, so the modules need neither MPI nor NCCL, and do not link PyTorch either.
set(HMOE_WITH_MPI OFF CACHE STRING "")
set(HMOE_WITH_NCCL OFF CACHE STRING "")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include(../../cmake/hmoe-nvcc.cmake)
add_subdirectory(../.. hmoe)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

nanobind_add_module(_host NOMINSIZE NB_SUPPRESS_WARNINGS src/host.cpp)
target_link_libraries(_host PRIVATE hmoe::compiled OpenMP::OpenMP_CXX)
target_compile_options(_host PRIVATE -Wall -Wextra -Wshadow)
install(TARGETS _host LIBRARY DESTINATION hmoe_torch)

# A module of its own, so that only ranks on several nodes load UCX, and the rest works where it is missing.
if(TARGET hmoe::ucx)
  nanobind_add_module(_ucx NOMINSIZE NB_SUPPRESS_WARNINGS src/ucx.cpp)
  target_link_libraries(_ucx PRIVATE hmoe::ucx)
  target_compile_options(_ucx PRIVATE -Wall -Wextra -Wshadow)
  set_target_properties(_ucx PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _ucx LIBRARY DESTINATION hmoe_torch)
endif()

if(TARGET hmoe::cuda)
  find_package(CUDAToolkit REQUIRED)
  hmoe_enable_cuda()
  hmoe_add_compiled(compiled_cuda ${hmoe_SOURCE_DIR}/kernels)

  nanobind_add_module(_cuda NOMINSIZE NB_SUPPRESS_WARNINGS src/cuda.cu)
  target_link_libraries(_cuda PRIVATE hmoe::compiled_cuda)
  target_compile_options(_cuda PRIVATE --Werror=all-warnings ${hmoe_product_gpu_flags})
  target_compile_options(hmoe_compiled_cuda PRIVATE ${hmoe_product_gpu_flags})
  set_target_properties(_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _cuda LIBRARY DESTINATION hmoe_torch)
endif()
