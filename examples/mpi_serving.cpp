// A server that outlives its ranks. Stop one or kill it with kill -9, and the others repeat the step, with
// the same bits.
//
//     mpirun --mca orte_allowed_exit_without_sync 1 -n 4 hmoe-survivable mpi_serving [STEPS [TIMEOUT [IDLE]]]
//
// TIMEOUT and IDLE are in seconds.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include <hmoe/hmoe.hpp>
#include <hmoe/transport/mpi.hpp>

constexpr int experts = 16, k = 4, hidden = 256, tokens = 32;  // tokens on each rank
constexpr hmoe::balance_options twice{.min_replicas = 2};

using seconds = std::chrono::duration<double>;
using dispatcher = hmoe::dispatcher<float, hmoe::host_executor>;

struct settings {
  std::int64_t steps = 20;
  seconds timeout{10};
  seconds idle{0};  // before each request
};

std::vector<float> random_values(std::int64_t count, std::int64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

/// Stands for reading a checkpoint, which happens once. An expert scales each column by a weight.
std::vector<float> load(std::span<const std::int32_t> held) {
  std::vector<float> weights;
  for (const std::int32_t expert : held)
    std::ranges::copy(random_values(hidden, -1 - expert), std::back_inserter(weights));
  return weights;
}

hmoe::dispatcher_options options_for(seconds timeout) {
  return {.experts = experts,
          .top_k = k,
          .hidden = hidden,
          .max_tokens = tokens,
          .summation = hmoe::summation::by_choice,  // the same bits on any ranks
          .spare_slots = experts,
          .exchange = {.timeout = timeout}};
}

/// One rank's part of a request.
struct batch {
  explicit batch(std::int64_t seed)
      : x(random_values(tokens * hidden, 2 * seed)),
        logits(random_values(tokens * experts, 2 * seed + 1)),
        y(x.size()) {}

  std::vector<float> x, logits, y;
};

void run_layer(dispatcher& moe, const std::vector<float>& own_weights, batch& request) {
  auto& [x, logits, y] = request;
  std::vector<float> weights(tokens * k);
  std::vector<std::int32_t> ids(tokens * k);
  const hmoe::routing routing{.ids = {ids.data(), tokens, k}, .weights = {weights.data(), tokens, k}};
  hmoe::route(hmoe::host_executor(), hmoe::gates::mixtral, hmoe::matrix_view{logits.data(), tokens, experts},
              routing);
  const auto plan = moe.plan(routing);
  const auto inbox = moe.dispatch(plan, {x.data(), tokens, hidden});
  std::int64_t slot = 0;
  for (const auto [expert, rows] : inbox.by_expert()) {
    const float* const scale = &own_weights[hidden * slot++];
    for (std::int64_t i = 0; i < rows.rows * hidden; ++i) rows.data[i] *= scale[i % hidden];
  }
  moe.combine(plan, inbox.rows(), hmoe::matrix_view{y.data(), tokens, hidden});
}

class server {
 public:
  server(const settings& given, int name) : settings_(given), name_(name) {}

  /// One attempt, which returns once the last request is answered. All that a failure poisons lives in here.
  void serve(hmoe::mpi_transport& world, hmoe::job_state& job) {
    if (job.failure()) std::printf("%s\n", job.failure()->what());
    const hmoe::dispatcher_options options = options_for(settings_.timeout);
    hmoe::work_signal signal(world, options.exchange);
    dispatcher moe(hmoe::host_executor(), world, options);
    const bool resumed = job.has_placement();
    if (resumed) {
      moe.set_placement(job.placement());
    } else {
      const hmoe::placement table = hmoe::balanced_placement(loads_, moe.topology(), twice);
      job.set_placement(moe, table,
                        [this, loaded = load(table.experts_of(moe.rank()))] { weights_ = loaded; });
    }
    const std::int64_t first = std::max<std::int64_t>(job.step(), 1);
    for (std::int64_t step = first;; ++step) {
      const bool repeated = resumed && step == first;
      await_request(signal, job, step, world.rank() == 0, repeated ? seconds(0) : settings_.idle);
      answer(moe, step, step == first);
      if (step >= settings_.steps) return;
      if (repeated && world.size() >= twice.min_replicas) restore_replicas(moe, job);
    }
  }

  bool all_right() const { return wrong_steps_ == 0; }

 private:
  /// The front end waits for a request, and the others sleep. It wakes them with no work twice in a timeout,
  /// so that they notice if it is lost, or if a rank wants to join.
  void await_request(hmoe::work_signal& signal, hmoe::job_state& job, std::int64_t step, bool front_end,
                     seconds idle) const {
    const seconds beat = settings_.timeout / 2;
    for (;; idle -= beat) {
      job.begin_step(step);
      if (front_end) std::this_thread::sleep_for(std::min(idle, beat));
      if (signal.wait(front_end && idle <= beat ? step : 0, settings_.timeout) != 0) return;
    }
  }

  /// Compares each output with that of one rank which holds every expert.
  void answer(dispatcher& moe, std::int64_t step, bool is_first) {
    batch request(step * hmoe::limits::ranks + name_);
    batch expected = request;
    run_layer(moe, weights_, request);
    run_layer(alone_, all_weights_, expected);
    const bool right = request.y == expected.y;
    wrong_steps_ += right ? 0 : 1;
    if (right && !is_first && step != settings_.steps) return;
    std::printf("rank %d: step %lld on %d ranks is %s\n", name_, static_cast<long long>(step), moe.size(),
                right ? "right" : "WRONG");
  }

  void restore_replicas(dispatcher& moe, hmoe::job_state& job) {
    const hmoe::placement table = hmoe::rebalanced_placement(loads_, moe.topology(), moe.placement(), twice);
    job.move_experts(moe, table, weights_, hidden);
    std::printf("rank %d: every expert has two replicas again\n", name_);
  }

  settings settings_;
  int name_;  // its rank in the whole job
  std::vector<double> loads_ = std::vector<double>(experts, 1);
  std::vector<float> weights_;  // a row for each of this rank's slots
  dispatcher alone_{hmoe::host_executor(), options_for(settings_.timeout)};
  std::vector<float> all_weights_ = load(alone_.local_experts());
  std::int64_t wrong_steps_ = 0;
};

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const std::span arguments(argv, argc);
  settings given;
  if (argc > 1) given.steps = std::atoll(arguments[1]);
  if (argc > 2) given.timeout = seconds(std::atof(arguments[2]));
  if (argc > 3) given.idle = seconds(std::atof(arguments[3]));

  hmoe::mpi_transport job(MPI_COMM_WORLD, given.timeout);
  std::printf("rank %d is process %d\n", job.rank(), getpid());
  server rank(given, job.rank());
  const std::vector<int> lost = hmoe::run_with_recovery(
      job, {.timeout = given.timeout},
      [&](hmoe::mpi_transport& world, hmoe::job_state& state) { rank.serve(world, state); });
  if (lost.empty()) MPI_Finalize();  // it would wait for a lost rank
  return rank.all_right() ? 0 : 1;
} catch (const hmoe::error& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
