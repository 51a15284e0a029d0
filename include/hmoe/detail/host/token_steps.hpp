// The steps that only routing needs, on the host: a body for each token, and a body for one team.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/host/avx2.hpp>
#include <hmoe/detail/host/backend.hpp>
#include <hmoe/detail/host/parallel.hpp>
#include <hmoe/detail/host/token_avx2.hpp>
#include <hmoe/detail/host/token_portable.hpp>

namespace hmoe::detail {

/// One stripe per thread.
inline std::int64_t tally_stripes(const host_backend& backend) { return backend.threads(); }

/// What one thread does of a `token_work`.
struct token_run {
  std::int64_t first;
  std::int64_t last;
  row_arena arena;
  std::int64_t* tallies;
};

// nvcc's device pass would object to bodies that call a host token.
#ifndef __CUDA_ARCH__
template <class Body>
#ifdef HMOE_DETAIL_AVX2
[[gnu::cold]]  // few x86 CPUs need this twin, so it is compiled for size, which is sooner done
#endif
void run_tokens_portable(const token_work work, const token_run share, const Body body) {
  for (std::int64_t index = share.first; index < share.last; ++index) {
    portable_token token(work, index, share.arena, share.tallies);
    body(token);
  }
}
#endif

#ifdef HMOE_DETAIL_AVX2
template <class Body>
[[gnu::flatten]] HMOE_DETAIL_AVX2 void run_tokens_avx2(const token_work work, const token_run share,
                                                       const Body body) {
  for (std::int64_t index = share.first; index < share.last; ++index) {
    avx2_token token(work, index, share.arena, share.tallies);
    body(token);
  }
}
#endif

template <class Body>
void for_each_token(host_backend& backend, const token_work& work, [[maybe_unused]] const Body& body) {
  constexpr std::int64_t logits_per_thread = 1 << 14;  // fewer finish before another thread wakes
  const std::int64_t runs =
      std::clamp<std::int64_t>(work.tokens * work.experts / logits_per_thread, 1, backend.threads());
  scratch_frame frame(backend.scratch());
  const auto floats = frame.take_matrix<float>(runs, work.arena_size());
  const auto integers = frame.take_matrix<std::int32_t>(runs, work.arena_size());
  parallel_runs(backend, runs, 1, [&](std::int64_t first, std::int64_t last) {
    [[maybe_unused]] const token_run share{
        run_start(work.tokens, runs, first), run_start(work.tokens, runs, last),
        row_arena(floats.row(first), integers.row(first)), work.tallies.row(first)};
#ifdef HMOE_DETAIL_AVX2
    if (backend.avx2()) {
      run_tokens_avx2(work, share, body);
      return;
    }
#endif
#ifndef __CUDA_ARCH__
    run_tokens_portable(work, share, body);
#endif
  });
}

/// The team of detail/routing/even_out.hpp, with one member.
struct single_thread_team {
  HMOE_HOST_DEVICE static constexpr int member() { return 0; }
  HMOE_HOST_DEVICE static constexpr int size() { return 1; }
  HMOE_HOST_DEVICE static void sync() {}
  HMOE_HOST_DEVICE static std::int32_t claim(std::int32_t* counter) { return (*counter)++; }
  HMOE_HOST_DEVICE static std::int64_t min(std::int64_t value) { return value; }
};

template <class Body>
void run_as_team(host_backend& /*backend*/, const Body body) {
  body(single_thread_team{});
}

}  // namespace hmoe::detail
