/// @file
/// The one exception that hmoe throws.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace hmoe {

/// What kind of thing went wrong. The last four poison the object that threw, and so does `out_of_memory` in
/// the middle of a collective call.
enum class errc : std::uint8_t {
  invalid_argument,  ///< A bad option, shape, id or pointer. Nothing was written.
  disagreement,      ///< The ranks gave different options or sizes. No payload moved.
  overflow,          ///< The rows do not fit the bounds that the options set.
  out_of_memory,     ///< An allocation failed.
  out_of_order,      ///< The ranks are in different calls.
  timeout,           ///< A peer stayed silent past the deadline.
  backend,           ///< MPI, NCCL, CUDA, the system or a peer reported a failure.
  poisoned,          ///< An earlier failure made the object unusable.
};

/// An error whose text says what happened, where, and what to do.
class error : public std::runtime_error {
 public:
  /// `what()` becomes "hmoe: " and then `text`. A transport that loses its link to a peer names it in
  /// `suspects`.
  error(errc code, const std::string& text, int native_code = 0, const std::vector<int>& suspects = {})
      : std::runtime_error("hmoe: " + text),
        code_(code),
        native_code_(native_code),
        suspects_(suspects.empty() ? nullptr : std::make_shared<const std::vector<int>>(suspects)) {}

  /// What kind of thing went wrong.
  errc code() const noexcept { return code_; }

  /// The backend's own code (an MPI error, `ncclResult_t`, `cudaError_t` or `errno`), or 0.
  int native_code() const noexcept { return native_code_; }

  /// The ranks that seem to be lost, in rising order: those that did not answer the roll call, or else one
  /// that reported a failure. With no roll call they are the ranks that this one was waiting for, which may
  /// be healthy. It is this rank's view, which others need not share. `errc::poisoned` repeats those of the
  /// first failure.
  std::vector<int> suspects() const { return suspects_ ? *suspects_ : std::vector<int>(); }

 private:
  errc code_;
  int native_code_;
  std::shared_ptr<const std::vector<int>> suspects_;  // shared, because copying an exception must not throw
};

}  // namespace hmoe
