#include <functional>

#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

/// Gives the object back after moving from it.
template <class T>
T& moved_from(T& object) {
  const T taken = std::move(object);
  return object;  // NOLINT(bugprone-use-after-move): this is the misuse under test
}

TEST(MovedFrom, ObjectsRefuseEveryUseUntilAssignedTo) {
  const dispatcher_options options{.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1};
  auto moe = make_dispatcher<float>(host_executor(), options);
  std::int32_t id = 0;
  float value = 3;
  const matrix_view x{&value, 1, 1};
  const routing chosen{{&id, 1, 1}, x};
  plan made = moe.plan(chosen);
  inbox<float> arrived = moe.dispatch(made, x);
  placement where = moe.placement();

  const auto expect_refused = [](const char* what, std::initializer_list<std::function<void()>> uses) {
    for (const auto& use : uses) EXPECT_TRUE(refuses({what, "moved from"}, use));
  };
  moved_from(arrived);
  expect_refused("inbox", {[&] { arrived.rows(); }, [&] { arrived.weights(); }, [&] { arrived.plan(); },
                           [&] { arrived.by_expert(); }});
  moved_from(where);
  expect_refused("placement",
                 {[&] { where.experts_of(0); }, [&] { where.ranks(); }, [&] { moe.set_placement(where); }});
  plan copy = made;
  moved_from(copy);
  expect_refused("plan", {[&] { copy.tokens(); }, [&] { moe.dispatch(copy, x); }});
  moved_from(moe);
  expect_refused("dispatcher", {[&] { moe.plan(chosen); }, [&] { moe.dispatch(made, x); },
                                [&] { moe.rank(); }, [&] { moe.lease(made, 1); }, [&] { moe.status(); },
                                [&] { moe.counters(); }, [&] { std::ignore = moe.begin_dispatch(made, x); },
                                [&] { plan_parts(moe, chosen, std::span(&copy, 1)); }});

  moe = make_dispatcher<float>(host_executor(), options);
  arrived = moe.dispatch(moe.plan(chosen), x);
  EXPECT_EQ(arrived.rows()(0, 0), 3);
}

}  // namespace
}  // namespace hmoe::test
