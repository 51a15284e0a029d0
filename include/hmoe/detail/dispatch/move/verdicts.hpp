// Carries the verdicts of a plan that was not counted back with its rows, so that every rank hears of every
// other's.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/move/hop_areas.hpp>
#include <hmoe/detail/dispatch/plan/row_samples.hpp>

namespace hmoe::detail {

/// What this rank's headers say of its batch, and of the call.
struct own_prints {
  const plan_totals* totals;
  std::uint32_t call;

  HMOE_HOST_DEVICE batch_prints get() const {
    batch_prints prints = totals->prints;
    prints.words[batch_prints::call] = call;
    return prints;
  }
};

/// By upstream peer.
struct tell_verdict {
  row_places headers;
  own_prints own;
  returned_verdict* so_far;
  bool is_first;  // of the call's hops
  std::uint64_t tag;
  std::int32_t self;
  const std::int32_t* negated_rows;  // by peer, if the messages' sizes go in their headers
  std::int64_t stride;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t peer) const {
    const problem found = own.totals->own;
    const returned_verdict verdict = is_first ? returned_verdict{found, found.voids_step() ? 1 : 0} : *so_far;
    const std::int64_t bytes =
        negated_rows == nullptr ? 0 : packet_header_bytes - negated_rows[peer] * stride;
    const return_header header{{tag, bytes}, verdict, own.get(), self};
    auto& place = header_of<return_header>(headers, peer);
    if (is_set(halted)) return;
    place = header;
    if (is_first && peer == 0) *so_far = verdict;
  }
};

/// By downstream peer.
struct hear_verdict {
  row_places headers;
  own_prints own;
  returned_verdict* so_far;
  bool compares;  // whether the ranks share their batch
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t peer) const {
    const auto header = header_of<return_header>(headers, peer);
    const batch_prints prints = own.get();
    if (is_set(halted)) return;
    returned_verdict heard = header.verdict;
    for (int word = 0; word < batch_prints::count; ++word) {
      if (!compares || header.prints.words[word] == prints.words[word]) continue;
      heard = {heard.found.with(problem::of(batch_prints::difference(word), header.sender)), 1};
    }
    so_far->found.note(heard.found);
    if (heard.voided != 0) atomic_add(&so_far->voided, 1);
  }
};

/// Once, after the last hop.
struct conclude_verdict {
  const plan_totals* totals;
  ledger_words* words;
  plan_status* status;  // null if the host will throw instead
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    plan_verdict verdict = totals->verdict;
    verdict.found = words->returned.found;
    if (is_set(halted)) return;
    words->conclusion = verdict;
    if (status != nullptr) status->raise_if_failed(verdict);
  }
};

/// By token: adds a few of its bytes to a print, so that ranks notice if their batches differ.
struct sample_tokens {
  static constexpr std::uint32_t samples = 8;
  static constexpr std::uint32_t scale_samples = 3;

  matrix_view<const std::byte> rows;
  matrix_view<const std::byte> scales;  // empty unless the rows are the caller's codes
  matrix_view<const std::byte> row_scales;
  const address* choices;  // of the first level; a token that has none counts for nothing, whatever it holds
  std::int32_t k;
  std::uint32_t* print;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    std::uint64_t hash = mix_samples<samples>(token, rows.row(token), rows.columns);
    if (scales.columns > 0) hash = mix_samples<scale_samples>(hash, scales.row(token), scales.columns);
    if (row_scales.columns > 0)
      hash = mix_samples<scale_samples>(hash, row_scales.row(token), row_scales.columns);
    bool chosen = false;
    for (std::int32_t j = 0; j < k; ++j) chosen |= choices[token * k + j].has_row();
    if (chosen) atomic_add(print, static_cast<std::uint32_t>(hash));
  }
};

}  // namespace hmoe::detail
