// A server that outlives its ranks. Kill one with kill -9, and the others repeat the step, with the same
// bits.
//
//     mpirun --enable-recovery -n 4 mpi_serving [STEPS [TIMEOUT_SECONDS [IDLE_SECONDS]]]
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <optional>
#include <random>
#include <span>
#include <thread>
#include <utility>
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

/// A table, and the weights of this rank's slots in it. An expert scales each column by a weight.
struct shard {
  hmoe::placement table;
  std::vector<float> weights;

  hmoe::matrix_view<float> rows() { return {weights.data(), std::ssize(weights) / hidden, hidden}; }
};

/// Stands for reading a checkpoint, which happens once.
shard load(const hmoe::placement& table, int rank) {
  shard loaded{table, {}};
  for (const std::int32_t expert : table.experts_of(rank))
    std::ranges::copy(random_values(hidden, -1 - expert), std::back_inserter(loaded.weights));
  return loaded;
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

void run_layer(dispatcher& moe, shard& own, batch& request) {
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
    const float* const scale = own.rows().row(slot++);
    for (std::int64_t i = 0; i < rows.rows * hidden; ++i) rows.data[i] *= scale[i % hidden];
  }
  moe.combine(plan, inbox.rows(), hmoe::matrix_view{y.data(), tokens, hidden});
}

class server {
 public:
  server(const settings& given, int rank, const hmoe::topology& nodes)
      : settings_(given), name_(rank), own_(load(hmoe::balanced_placement(loads_, nodes, twice), rank)) {
    std::printf("rank %d is process %d\n", name_, getpid());
  }

  /// Returns once the last request is answered. All that a failure poisons lives in here.
  void serve() {
    const hmoe::dispatcher_options options = options_for(settings_.timeout);
    hmoe::mpi_transport world(comm_);
    hmoe::work_signal signal(world, options.exchange);
    dispatcher moe(hmoe::host_executor(), world, options);
    moe.set_placement(own_.table);
    for (;; ++step_) {
      step_ = await_request(signal, world.rank() == 0);
      if (step_ > settings_.steps) return;
      answer(moe);
      if (std::exchange(short_of_replicas_, false) && world.size() >= twice.min_replicas)
        restore_replicas(moe);
    }
  }

  /// MPI makes the survivors' communicator, which needs them all to give the same `lost`.
  void go_on_without(const std::vector<int>& lost) {
    // These calls have no deadline. If the ranks' views differ, or another is lost now, SIGALRM ends the
    // wait.
    alarm(static_cast<unsigned>(std::ceil(patience * settings_.timeout.count())));
    MPI_Group all = MPI_GROUP_NULL, left = MPI_GROUP_NULL;
    MPI_Comm_group(comm_, &all);
    MPI_Group_excl(all, static_cast<int>(lost.size()), lost.data(), &left);
    MPI_Comm_create_group(comm_, left, 0, &comm_);  // the old one is not freed, which would be collective
    MPI_Group_free(&all);
    MPI_Group_free(&left);
    // Some ranks may have finished the step, or the change of table, that others were in.
    std::int64_t newest = version_;
    MPI_Allreduce(MPI_IN_PLACE, &step_, 1, MPI_INT64_T, MPI_MIN, comm_);
    MPI_Allreduce(MPI_IN_PLACE, &newest, 1, MPI_INT64_T, MPI_MAX, comm_);
    alarm(0);
    // MPI cannot call back a message, so what the failed call was given is set aside for good.
    abandoned_.push_back(std::move(batch_.x));
    abandoned_.push_back(std::move(batch_.y));
    if (newest > version_) {
      adopt_next_shard();
    } else if (next_) {
      abandoned_.push_back(std::exchange(own_.weights, std::vector(own_.weights)));
      abandoned_.push_back(std::move(next_->weights));
      next_.reset();
    }
    own_.table = hmoe::placement_without(own_.table, lost);
    short_of_replicas_ = true;
  }

  bool lost_a_rank() const { return comm_ != MPI_COMM_WORLD; }
  bool all_right() const { return wrong_steps_ == 0; }

 private:
  /// In timeouts. The survivors give up within one of each other.
  static constexpr double patience = 5;

  /// The front end waits for a request, and the others sleep. It wakes them with no work twice in a timeout,
  /// so that they notice if it is lost.
  std::int64_t await_request(hmoe::work_signal& signal, bool front_end) const {
    const seconds beat = settings_.timeout / 2;
    for (seconds idle = short_of_replicas_ ? seconds(0) : settings_.idle;; idle -= beat) {
      if (front_end) std::this_thread::sleep_for(std::min(idle, beat));
      const std::int64_t step = signal.wait(front_end && idle <= beat ? step_ : 0, settings_.timeout);
      if (step != 0) return step;
    }
  }

  /// Compares each output with that of one rank which holds every expert.
  void answer(dispatcher& moe) {
    batch_ = batch(step_ * hmoe::limits::ranks + name_);
    batch expected = batch_;
    run_layer(moe, own_, batch_);
    run_layer(alone_, all_experts_, expected);
    const bool right = batch_.y == expected.y;
    wrong_steps_ += right ? 0 : 1;
    if (right && step_ != 1 && step_ != settings_.steps && !short_of_replicas_) return;
    std::printf("rank %d: step %lld on %d ranks is %s\n", name_, static_cast<long long>(step_), moe.size(),
                right ? "right" : "WRONG");
  }

  void restore_replicas(dispatcher& moe) {
    const hmoe::placement table = hmoe::rebalanced_placement(loads_, moe.topology(), moe.placement(), twice);
    next_ = {table, std::vector<float>(table.experts_of(moe.rank()).size() * hidden)};
    moe.move_experts(moe.placement(), own_.rows(), table, next_->rows());
    moe.set_placement(table);  // no rank gets past this until all have their new weights
    adopt_next_shard();
    std::printf("rank %d: every expert has two replicas again\n", name_);
  }

  void adopt_next_shard() {
    own_ = *std::exchange(next_, std::nullopt);
    ++version_;
  }

  settings settings_;
  MPI_Comm comm_ = MPI_COMM_WORLD;
  int name_;  // its first rank
  std::int64_t step_ = 1;
  std::vector<double> loads_ = std::vector<double>(experts, 1);
  shard own_;
  std::optional<shard> next_;  // during a move
  std::int64_t version_ = 0;   // of the table
  batch batch_{0};
  std::vector<std::vector<float>> abandoned_;
  bool short_of_replicas_ = false;
  shard all_experts_ = load(hmoe::placement::even(experts, 1), 0);
  dispatcher alone_{hmoe::host_executor(), options_for(settings_.timeout)};
  std::int64_t wrong_steps_ = 0;
};

server start(const settings& given) {
  hmoe::mpi_transport world(MPI_COMM_WORLD);
  return {given, world.rank(), hmoe::make_communicator(hmoe::host_executor(), world).topology()};
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const std::span arguments(argv, argc);
  settings given;
  if (argc > 1) given.steps = std::atoll(arguments[1]);
  if (argc > 2) given.timeout = seconds(std::atof(arguments[2]));
  if (argc > 3) given.idle = seconds(std::atof(arguments[3]));
  try {
    server rank = start(given);
    for (bool done = false; !done;) {
      try {
        rank.serve();
        done = true;
      } catch (const hmoe::error& failure) {
        if (failure.suspects().empty()) throw;
        std::printf("%s\n", failure.what());
        rank.go_on_without(failure.suspects());
      }
    }
    if (rank.lost_a_rank()) std::_Exit(rank.all_right() ? 0 : 1);  // MPI_Finalize would wait for it
    MPI_Finalize();
    return rank.all_right() ? 0 : 1;
  } catch (const hmoe::error& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    std::_Exit(1);
  }
}
