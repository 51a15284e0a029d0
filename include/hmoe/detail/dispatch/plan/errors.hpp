// Turns the verdicts of plans into errors, and keeps the status in which calls that cannot throw leave
// theirs.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/memory/shape.hpp>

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

  /// Local, for a verdict that has failed.
  error describe(const plan_verdict& verdict) const {
    const std::string rank = name_ranks({verdict.found.rank()}, context_.nodes());
    switch (verdict.found.kind()) {
      case problem_kind::stale_graph:
        return {errc::invalid_argument,
                "a graph that was captured before set_placement was replayed, and its outputs are NaN; "
                "capture it again."};
      case problem_kind::refused:
      case problem_kind::bad_id:
        if (verdict.bad_choice == unset)
          return {errc::invalid_argument,
                  text(rank, " gave bad ids or arguments; its own error has the details.")};
        return {errc::invalid_argument, text("on ", name_ranks({context_.rank()}, context_.nodes()), ", ",
                                             bad_id(verdict), " That token's outputs are NaN.")};
      case problem_kind::other_tag:
        return other_tags(text(rank, " gave another than a peer"));
      case problem_kind::other_tokens:
        return not_shared("the number of tokens", text(rank, " has another than a peer"));
      case problem_kind::other_call:
        return not_shared(
            "the call",
            text(rank, " has another operation, plan, width, element type or format than a peer"));
      case problem_kind::other_routing:
        return not_shared("the routing", text(rank, " has other ids or weights than a peer"));
      case problem_kind::other_values:
        return not_shared("the tokens", text(rank, " has other values than a peer"));
      case problem_kind::other_gradients:
        return not_shared("the output's gradient",
                          text(rank, " gave combine_backward other values than a peer"));
      default:
        return lack_of_rows(rank, verdict.found);
    }
  }

  /// Collective, for a verdict that every rank has and throws. The ranks first pool what they know of it.
  /// `refusal` is this rank's own, if it has one.
  error describe_together(const plan_verdict& verdict, const std::optional<error>& refusal, std::int32_t tag,
                          std::int64_t tokens) const {
    const auto differences = [&](std::int64_t own) {
      std::map<int, std::string> all;
      for (const std::int64_t given : gather(context_.peers(), own))
        all.emplace(static_cast<int>(all.size()), text(given));
      return name_differences(all);
    };
    const problem_kind kind = verdict.found.kind();
    if (kind == problem_kind::other_tag) return other_tags(differences(static_cast<std::uint32_t>(tag)));
    if (kind == problem_kind::other_tokens) return not_shared("the number of tokens", differences(tokens));
    if (kind != problem_kind::refused && kind != problem_kind::bad_id) return describe(verdict);
    std::optional<error> own = refusal;
    if (!own && verdict.bad_choice != unset) own = error(errc::invalid_argument, bad_id(verdict));
    return first_error(context_.peers(), own).value_or(describe(verdict));
  }

 private:
  static error other_tags(const std::string& which) {
    return {errc::disagreement,
            text("ranks disagree on the plan's tag: ", which,
                 ". They are in different layers; all ranks must call the same layers in the same order.")};
  }
  static error not_shared(const char* what, const std::string& which) {
    return {errc::disagreement,
            text("ranks disagree on ", what, ": ", which, ", but dispatch_shared needs the same on all.")};
  }

  std::string bad_id(const plan_verdict& verdict) const {
    return text("ids[", verdict.bad_choice / shape_.k, ", ", verdict.bad_choice % shape_.k, "] is ",
                verdict.bad_id, "; an id must be from 0 to ", shape_.options.experts - 1,
                ", or -1 for none.");
  }

  error lack_of_rows(const std::string& rank, problem found) const {
    const bool per_expert = shape_.options.rows_per_expert != 0 && found.kind() == problem_kind::overflow;
    const std::string need =
        text(per_expert ? "an expert on " : "the inbox of ", rank, " needs ", found.rows(), " rows, ");
    if (found.kind() == problem_kind::no_memory)
      return {errc::out_of_memory, need + "and there is no memory for them. Smaller calls still work."};
    if (found.kind() == problem_kind::few_own_rows)
      return {errc::overflow,
              need + "but the matrix that it gave for them has fewer. Give a larger one, or none."};
    return {errc::overflow,
            text(need, per_expert ? "but rows_per_expert is " : "but max_inbox_rows is ",
                 per_expert ? shape_.options.rows_per_expert : shape_.inbox_rows,
                 ". Build a dispatcher with a larger bound, or limit the routing's capacity.")};
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  memory_block status_;
};

}  // namespace hmoe::detail
