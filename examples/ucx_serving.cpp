// The server of server.hpp, on plain processes. Start a killed rank again with the same words, and it joins.
//
//     for rank in 0 1 2 3; do ucx_serving 127.0.0.1:29500 $rank 4 [STEPS [TIMEOUT [IDLE]]] & done
#include <hmoe/transport/ucx.hpp>

#include "server.hpp"

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::fprintf(stderr, "usage: %s HOST:PORT RANK SIZE [STEPS [TIMEOUT [IDLE]]]\n", argv[0]);
    return 2;
  }
  const settings given(std::span(argv, argc).subspan(4));
  const char* const name = std::getenv("HMOE_JOB_NAME");
  hmoe::ucx_transport job(argv[1], std::atoi(argv[2]), std::atoi(argv[3]),
                          {.job_name = name == nullptr ? "" : name});
  server rank(given, job.rank());
  hmoe::run_with_recovery(
      job, {.timeout = given.timeout},
      [&](hmoe::ucx_transport& world, hmoe::job_state& state) { rank.serve(world, state); });
  return rank.all_right() ? 0 : 1;
} catch (const hmoe::error& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
