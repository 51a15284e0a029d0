// The insides of `run_with_recovery`, free of the transports' types. recovery_loop_impl.hpp defines them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/detail/values/timeout.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

/// The first part is `job_state`'s, which has the contracts.
class recovery_state {
 public:
  virtual ~recovery_state() = default;
  virtual const member_list& members() const = 0;
  virtual std::vector<int> lost() const = 0;
  virtual const std::optional<error>& failure() const = 0;
  virtual std::int64_t step() const = 0;
  virtual void begin_step(std::int64_t step) = 0;
  virtual bool has_placement(int layer) const = 0;
  virtual placement table(int layer) const = 0;
  virtual void set_placement(int layer, const placement& next, std::function<void()> adopt,
                             const std::function<void()>& set_on_dispatcher) = 0;

  /// Agrees on members and calls `attempt()`, until that has ended well. It makes a transport and calls
  /// `serve_on`.
  virtual void run(const std::function<void()>& attempt) = 0;
  virtual void serve_on(std::unique_ptr<any_transport> world, const std::function<void()>& serve) = 0;
};

HMOE_DETAIL_INLINE std::unique_ptr<recovery_state> make_recovery_loop(std::unique_ptr<any_transport> job,
                                                                      time_span timeout);

}  // namespace hmoe::detail
