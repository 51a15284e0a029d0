#include "routing/batch.hpp"
#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

using Collective = on_device;

using routing_ranks = communicator<executor>;

/// Where each rank's tokens start, of 60. One rank has none.
const std::vector<indices> token_splits{{0, 60}, {0, 31, 31, 60}, {0, 7, 30, 41, 60}};

template <class T>
std::vector<T> rows_of(const std::vector<T>& all, const staged& batch, std::int64_t columns) {
  const auto first = all.begin() + batch.options.first_token * columns;
  return {first, first + batch.logits.rows * columns};
}

/// Calls `body(communicator, batch)` with each rank's share of the tokens.
void on_shares(const sample& data, const indices& starts,
               const std::function<void(routing_ranks&, const staged&)>& body, const topology& nodes = {}) {
  on_ranks(static_cast<int>(starts.size()) - 1, [&](const executor& exec, thread_transport& world) {
    auto ranks = make_communicator(exec, world, {.topology = nodes});
    body(ranks,
         staged(exec, data.slice(starts[world.rank()], starts[world.rank() + 1] - starts[world.rank()])));
    ranks.synchronize();
  });
}

/// `work(scope, batch)` must leave the same bits on any number of ranks as on one executor.
template <class Work>
void expect_as_one_rank(const sample& data, const Work& work) {
  const staged whole(data);
  work(whole.exec, whole);
  const indices ids = whole.ids.read();
  const std::vector<float> weights = whole.weights.read();
  const std::vector<float> gradient = whole.gradient.read();
  const std::vector<float> scalar = whole.scalar.read();
  for (const indices& starts : token_splits) {
    on_shares(data, starts, [&](routing_ranks& ranks, const staged& own) {
      work(ranks, own);
      EXPECT_EQ(own.ids.read(), rows_of(ids, own, data.k));
      EXPECT_EQ(own.weights.read(), rows_of(weights, own, data.k));
      EXPECT_EQ(own.gradient.read(), rows_of(gradient, own, data.experts));
      EXPECT_EQ(own.scalar.read(), scalar);
    });
  }
}

TEST_F(Collective, CapacityKeepsWhatOneRankWould) {
  sample data = sample::random(60, 10, 3);
  std::copy_n(data.logits.begin(), 200, data.logits.begin() + 400);  // equal weights on different ranks
  for (const keep_order keep :
       {keep_order::token_order, keep_order::choice_order, keep_order::highest_weight}) {
    expect_as_one_rank(data, [keep](auto& scope, const staged& batch) {
      apply_capacity(scope, {.experts = 10, .factor = 0.7, .keep = keep}, batch.run(gates::olmoe).choices);
    });
  }
}

TEST_F(Collective, OneRanksNanIsEveryRanksLoss) {
  sample data = sample::random(60, 12, 2);
  data.logits[0] = NAN;
  on_shares(data, token_splits[1], [](routing_ranks& ranks, const staged& own) {
    compute_loss(ranks, losses::balance{}, own.logits, own.choices, own.scalar.data(), own.options);
    EXPECT_TRUE(std::isnan(own.scalar.read()[0]));
  });
}

TEST_F(Collective, RanksWithDifferentOptionsGetNoPlausibleResult) {
  on_shares(sample::random(60, 12, 2), {0, 20, 40, 60}, [](routing_ranks& ranks, const staged& own) {
    const auto check = [](const char* named, const array<float>& result, const std::function<void()>& call) {
      if (on_gpu) {
        call();
        EXPECT_TRUE(std::isnan(result.read()[0])) << named;
      } else {
        EXPECT_TRUE(fails_with(errc::disagreement, {named}, call));
      }
    };
    const double factor = 1 + ranks.rank();
    const losses::balance loss{.score =
                                   ranks.rank() == 1 ? score_function::sigmoid : score_function::softmax};
    check("capacity", own.weights,
          [&] { apply_capacity(ranks, {.experts = 12, .factor = factor}, own.run(gates::olmoe).choices); });
    check("factor", own.weights,
          [&] { route(ranks, gates::expert_choice{factor}, own.logits, own.choices); });
    check("loss", own.scalar, [&] { compute_loss(ranks, loss, own.logits, own.choices, own.scalar.data()); });
  });
}

TEST_F(Collective, LossesAndTheirGradientsAreThoseOfTheWholeBatch) {
  const auto check = [](const auto& loss_of) {
    expect_as_one_rank(sample::random(60, 12, 2).in_training(), [&](auto& scope, const staged& batch) {
      compute_loss(scope, loss_of(batch), batch.logits, batch.choices, batch.scalar.data(), batch.options);
      loss_backward(scope, loss_of(batch), batch.logits, batch.choices, 2, batch.logits_gradient(),
                    batch.options);
    });
  };
  check([](const staged&) { return losses::balance{}; });
  check([](const staged&) { return losses::z{}; });
  check([](const staged&) { return losses::alignment{{3}}; });
  check([](const staged& batch) { return losses::importance_and_load{{.noise_logits = batch.logits}}; });
}

TEST_F(Collective, RoutedAndRunningCountsAreThoseOfTheWholeBatch) {
  expect_as_one_rank(sample::random(60, 12, 2), [](auto& scope, const staged& batch) {
    const array<std::int64_t> counts(batch.exec, 13);
    batch.run(gates::top_k{.groups = 3});
    compute_loss(scope, losses::balance{.running_counts = counts.view()}, batch.logits, batch.choices,
                 batch.scalar.data(), batch.options);
    const losses::balance second{.routed_ids = batch.choices.ids, .earlier_counts = counts.view()};
    compute_loss(scope, second, batch.logits, batch.choices, batch.scalar.data(), batch.options);
    loss_backward(scope, second, batch.logits, batch.choices, 2, batch.logits_gradient(), batch.options);
    EXPECT_EQ(counts.read().back(), 51);
  });
}

TEST_F(Collective, BalancedAndExpertChoiceSeeTheWholeBatch) {
  sample data = sample::random(60, 7, 1);
  for (float& logit : data.logits) logit = std::round(2 * logit);  // so that several assignments are best
  expect_as_one_rank(data, [](auto& scope, const staged& batch) {
    route(scope, gates::balanced{64}, batch.logits, batch.choices, batch.options);
  });
  expect_as_one_rank(sample::random(60, 7, 7), [](auto& scope, const staged& batch) {
    route(scope, gates::expert_choice{1.5}, batch.logits, batch.choices, batch.options);
  });
}

TEST_F(Collective, CountsAreSummedAndSentToTheirOwners) {
  // The larger number of experts is summed block by block; the smaller leaves a rank without any.
  for (const int experts : {3, 5001}) {
    const sample data = sample::random(60, 3, 2);
    const indices ids = staged(data).run(gates::olmoe).ids.read();
    const indices& starts = token_splits[2];
    on_shares(data, starts, [&](routing_ranks& ranks, const staged& own) {
      const array<std::int32_t> local(own.exec, experts);
      const array<std::int32_t> summed(own.exec, experts);
      count_experts(own.exec, own.run(gates::olmoe).choices, local.view());
      count_experts(ranks, own.choices, summed.view());
      indices expected(experts);
      for (int e = 0; e < 3; ++e) expected[e] = static_cast<int>(std::ranges::count(ids, e));
      EXPECT_EQ(summed.read(), expected);

      const std::int64_t first = detail::run_start(experts, 4, ranks.rank());
      const std::int64_t held = detail::run_start(experts, 4, ranks.rank() + 1) - first;
      const array<std::int32_t> global(own.exec, 4 * held);
      exchange_expert_counts(ranks, local.view(), {global.data(), 4, held});
      const indices got = global.read();
      for (int i = 0; i < 4 * held; ++i) {
        EXPECT_EQ(got[i], std::count(ids.begin() + 2 * starts[i / held],
                                     ids.begin() + 2 * starts[i / held + 1], first + i % held));
      }

      const array<float> bias(own.exec, experts);
      update_bias(ranks, local.view(), 1, bias.view());
      const double mean = 2.0 * static_cast<double>(data.real_tokens()) / experts;
      EXPECT_TRUE(all_close(
          bias.read(), oracle::transformed({expected.begin(), expected.end()},
                                           [mean](double load) { return (load < mean) - (load > mean); })));
    });
  }
}

indices swiped(const sample& data, const indices& starts, const placement& table) {
  indices owner(table.experts());
  for (int rank = 0; rank < 4; ++rank) {
    for (const int expert : table.experts_of(rank)) owner[expert] = rank;
  }
  indices ids = expected_choices(data, widened(data.logits), [&](std::int64_t, const reals& z) {
                  return oracle::softmax_of_top(z, data.k);
                }).ids;
  for (int round = 0; round < data.k; ++round) {
    std::vector<std::int64_t> room(4);
    for (int rank = 0; rank < 4; ++rank)
      room[rank] = data.slice(starts[rank], starts[rank + 1] - starts[rank]).real_tokens();
    std::vector<std::int64_t> rejected;
    for (std::int64_t i = round; i < std::ssize(ids); i += data.k) {
      if (ids[i] != no_expert && room[owner[ids[i]]]-- <= 0) rejected.push_back(i);
    }
    int rank = 0;
    for (const std::int64_t i : rejected) {
      while (room.at(rank)-- <= 0) ++rank;
      ids[i] = table.experts_of(rank)[round % table.experts_of(rank).size()];
    }
  }
  return ids;
}

TEST_F(Collective, SwipeGivesEachRankAsManyRowsAsItSends) {
  const sample data = sample::random(60, 10, 3);
  const placement mixed(10, {{7}, {0, 5, 2, 6}, {4, 1, 3}, {9, 8}});
  for (const placement* const table : {static_cast<const placement*>(nullptr), &mixed}) {
    const indices starts = table == nullptr ? indices{0, 15, 30, 45, 60} : indices{0, 0, 9, 40, 60};
    const indices ids = swiped(data, starts, table == nullptr ? placement::even(10, 4) : mixed);
    EXPECT_EQ(std::ranges::count_if(ids, [](int id) { return id >= 8; }),
              3 * data.slice(starts[3], 60 - starts[3]).real_tokens());
    on_shares(data, starts, [&](routing_ranks& ranks, const staged& own) {
      route(ranks, gates::swipe{table}, own.logits, own.choices, own.options);
      const sample share = data.slice(own.options.first_token, own.logits.rows);
      const token_rule rule = [mine = rows_of(ids, own, 3)](std::int64_t token, const reals& z) {
        const indices picks(mine.begin() + 3 * token, mine.begin() + 3 * token + 3);
        return oracle::choices{picks, oracle::softmax(oracle::pick(z, picks))};
      };
      EXPECT_TRUE(own.matches(expected_choices(share, widened(share.logits), rule)));
      check_backward(own, share, gates::swipe{}, rule);
    });
  }
}

TEST_F(Collective, TopologyAwareFindsItsNodesExperts) {
  on_shares(
      sample::random(60, 8, 2), token_splits[2],
      [](routing_ranks& ranks, const staged& own) {
        route(ranks, gates::topology_aware{.share = 0}, own.logits, own.choices, own.options);
        for (const int id : own.ids.read())
          EXPECT_TRUE(id == no_expert || id / 2 % 2 == ranks.rank() % 2) << id;
      },
      topology::from_labels({0, 1, 0, 1}));
}

TEST_F(Collective, TopologyAwareFollowsAPlacementWithReplicas) {
  const placement table(8, {{7, 0}, {0, 1, 2}, {5, 5}, {3, 4, 6}});
  const std::vector<indices> on_node{{1, 0, 0, 0, 0, 1, 0, 1}, {1, 1, 1, 1, 1, 0, 1, 0}};
  on_shares(
      sample::random(60, 8, 2), token_splits[2],
      [&](routing_ranks& ranks, const staged& own) {
        const array<std::int32_t> marks(own.exec, on_node[ranks.rank() % 2]);
        const indices expected = own.run(gates::topology_aware{.on_node = marks.view()}).ids.read();
        route(ranks, gates::topology_aware{.placement = &table}, own.logits, own.choices, own.options);
        EXPECT_EQ(own.ids.read(), expected);
      },
      topology::from_labels({0, 1, 0, 1}));
}

TEST_F(Collective, CountsFollowAPlacement) {
  constexpr int experts = 700;  // more than one step can carry
  std::vector<indices> held(3);
  for (int expert = experts - 1; expert >= 0; --expert) held[expert % 5 == 0 ? 0 : 2].push_back(expert);
  const placement table(experts, held);
  on_shares(sample::random(60, 3, 2), token_splits[1], [&](routing_ranks& ranks, const staged& own) {
    indices mine(experts), expected;
    std::iota(mine.begin(), mine.end(), ranks.rank() * experts);
    for (int source = 0; source < 3; ++source) {
      for (const int expert : held[ranks.rank()]) expected.push_back(source * experts + expert);
    }
    const array<std::int32_t> local(own.exec, mine), global(own.exec, std::ssize(expected));
    exchange_expert_counts(ranks, local.view(), {global.data(), 3, std::ssize(held[ranks.rank()])}, &table);
    EXPECT_EQ(global.read(), expected);
  });
}

TEST_F(Collective, APlacementThatDoesNotSuitTheCallIsRefused) {
  const placement replicated(3, {{0, 1}, {1}, {2}}), gap(3, {{0, 1}, {}, {2}}), other = placement::even(3, 2);
  on_shares(sample::random(60, 3, 2), token_splits[1], [&](routing_ranks& ranks, const staged& own) {
    const auto gate = [&](const auto& which) { route(ranks, which, own.logits, own.choices); };
    EXPECT_TRUE(refuses({"without replicas"}, [&] { gate(gates::swipe{&replicated}); }));
    EXPECT_TRUE(refuses({"rank 1 has none"}, [&] { gate(gates::swipe{&gap}); }));
    EXPECT_TRUE(refuses({"3 experts on 2 ranks"}, [&] { gate(gates::topology_aware{.placement = &other}); }));
    const array<std::int32_t> counts(own.exec, 3);
    EXPECT_TRUE(refuses({"without replicas"},
                        [&] { exchange_expert_counts(ranks, counts.view(), {}, &replicated); }));
  });
}

TEST_F(Collective, RandomDrawsNeedAFirstToken) {
  on_shares(sample::random(60, 8, 2), {0, 30, 60}, [](routing_ranks& ranks, const staged& own) {
    const route_options unset{.training = true};
    const gates::noisy_top_k noisy{.noise_logits = own.logits};
    const routing first{own.ids.matrix(1).slice(0, 30), own.weights.matrix(1).slice(0, 30)};
    const auto expect_refusal = [](const std::function<void()>& call) {
      EXPECT_TRUE(refuses({"first_token is not set"}, call));
    };
    const auto gate = [&](const auto& which) { route(ranks, which, own.logits, own.choices, unset); };
    expect_refusal([&] { gate(noisy); });
    expect_refusal([&] { gate(gates::gshard{}); });
    expect_refusal([&] { gate(gates::sparsemixer{}); });
    expect_refusal([&] { gate(gates::dense_to_sparse{}); });
    expect_refusal([&] { route(ranks, gates::switch_top_1{.jitter = 0.1F}, own.logits, first, unset); });
    expect_refusal([&] {
      route_backward(ranks, noisy, own.logits, own.choices, own.choices.weights, own.logits_gradient(),
                     unset);
    });
    const losses::importance_and_load loss{noisy};
    expect_refusal([&] { compute_loss(ranks, loss, own.logits, own.choices, own.scalar.data(), unset); });
    expect_refusal(
        [&] { loss_backward(ranks, loss, own.logits, own.choices, 1, own.logits_gradient(), unset); });

    EXPECT_NO_THROW(gate(gates::mixtral));
    EXPECT_NO_THROW(route(ranks, gates::switch_top_1{.jitter = 0}, own.logits, first, unset));
    EXPECT_NO_THROW(route(ranks, noisy, own.logits, own.choices));
    route(ranks, noisy, own.logits, own.choices, {.training = true, .first_token = 0});
    const std::vector<float> from_zero = own.weights.read();
    route(own.exec, noisy, own.logits, own.choices, unset);
    EXPECT_EQ(own.weights.read(), from_zero);
  });
}

}  // namespace
}  // namespace hmoe::test
