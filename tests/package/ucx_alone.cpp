// A job of one rank, which shows that the package brings UCX.
#include <algorithm>

#include <hmoe/transport/ucx.hpp>

int main() {
  const hmoe::ucx_transport world([](auto mine, auto all) { std::ranges::copy(mine, all.begin()); }, 0, 1);
  return world.size() == 1 ? 0 : 1;
}
