// Turns the verdicts of plans into errors, and keeps the status in which fixed-size plans leave theirs.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/choices.hpp>

namespace hmoe::detail {

template <class Backend>
class plan_errors {
 public:
  plan_errors(rank_context<Backend>& ranks, const dispatch_shape& shape)
      : context_(ranks), shape_(shape), status_(ranks.host_memory(), sizeof(plan_status), "a status") {
    *status() = {};
  }

  plan_status* status() const { return status_.data<plan_status>(); }
  std::uint64_t raised() const { return load_acquire(&status()->raised); }

  /// The first problem that has been left there since the last time.
  std::optional<error> take_status() {
    if (raised() == 0) return std::nullopt;
    const plan_verdict verdict = status()->verdict;
    store_release(&status()->raised, 0);
    return describe(verdict);
  }

  /// Of a verdict that has failed.
  error describe(const plan_verdict& verdict) const {
    if (verdict.stale_graph) {
      return {errc::invalid_argument,
              "a graph that was captured before set_placement was replayed, and its outputs are NaN; "
              "capture it again."};
    }
    if (verdict.refusing_rank != unset) {
      return {
          errc::invalid_argument,
          verdict.bad_choice != unset
              ? text("on ", name(context_.rank()), ", ", bad_id(verdict), " That token's outputs are NaN.")
              : text(name(verdict.refusing_rank),
                     " gave plan bad ids or arguments; its own error has the details.")};
    }
    if (verdict.rank_with_other_tag != unset)
      return other_tags(text(name(verdict.rank_with_other_tag), " gave another than a peer"));
    if (verdict.rank_with_other_routing != unset) {
      return {errc::disagreement,
              text("ranks disagree on the routing: ", name(verdict.rank_with_other_routing),
                   " has other ids or weights than a peer, but dispatch_shared needs the same on all.")};
    }
    return overflow(verdict);
  }

  /// Returns whether the plan failed. All ranks see the same verdict, so all take the same branch. With fixed
  /// sizes only bad arguments and unequal tags fail it, since the ranks cannot go on together. `refusal` is
  /// this rank's own, on entry; on return it is the error to throw, and the status is as it was before the
  /// plan.
  bool plan_failed(const plan_verdict& verdict, std::int32_t tag, std::uint64_t raised_before,
                   std::optional<error>& refusal) {
    if (verdict.refusing_rank != unset) {
      refusal = try_together(context_.peers(), [&] {
        if (refusal) throw error(*refusal);
        if (shape_.exact() && verdict.bad_choice != unset)
          throw error(errc::invalid_argument, bad_id(verdict));
      });
    }
    if (!refusal && verdict.rank_with_other_tag != unset) {
      std::map<int, std::string> tags;
      for (const std::int32_t given : gather(context_.peers(), tag))
        tags.emplace(static_cast<int>(tags.size()), text(static_cast<std::uint32_t>(given)));
      refusal = other_tags(name_differences(tags));
    }
    if (!refusal && shape_.exact() && verdict.overflowing_rank != unset) refusal = overflow(verdict);
    if (refusal) store_release(&status()->raised, raised_before);
    return refusal.has_value();
  }

 private:
  std::string name(int rank) const { return name_ranks({rank}, context_.nodes()); }

  static error other_tags(const std::string& which) {
    return {errc::disagreement,
            text("ranks disagree on the plan's tag: ", which,
                 ". They are in different layers; all ranks must call the same layers in the same order.")};
  }

  std::string bad_id(const plan_verdict& verdict) const {
    return text("ids[", verdict.bad_choice / shape_.top_k(), ", ", verdict.bad_choice % shape_.top_k(),
                "] is ", verdict.bad_id, "; an id must be from 0 to ", shape_.options.experts - 1,
                ", or -1 for none.");
  }

  error overflow(const plan_verdict& verdict) const {
    if (shape_.inbox.grows && verdict.rows_needed <= shape_.inbox.rows) {
      return {errc::out_of_memory,
              text("the inbox of ", name(verdict.overflowing_rank), " needs ", verdict.rows_needed,
                   " rows, and there is no memory for them. Smaller calls still work.")};
    }
    const bool per_expert = shape_.options.rows_per_expert != 0;
    return {
        errc::overflow,
        text(per_expert ? "an expert on " : "the inbox of ", name(verdict.overflowing_rank), " needs ",
             verdict.rows_needed, " rows, but ", per_expert ? "rows_per_expert is " : "max_inbox_rows is ",
             per_expert ? shape_.options.rows_per_expert : shape_.inbox.rows,
             ". Build a dispatcher with a larger bound, or limit the routing's capacity.")};
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  memory_block status_;
};

}  // namespace hmoe::detail
