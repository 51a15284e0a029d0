"""`MoE` with each gate, capacity and loss, against their definitions in docs/routing.md."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hmoe_torch as hmoe
from hmoe_torch import gates

TOKENS, EXPERTS, HIDDEN = 6, 8, 5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Scaling(nn.Module):
    """Expert e multiplies by e + 1."""

    def __init__(self, dispatcher):
        super().__init__()
        self.factors = torch.tensor(dispatcher.local_experts) + 1

    def forward(self, rows, plan):
        return rows * self.factors[plan.row_slots, None]


def make_layer(gate, top_k, experts=EXPERTS, exchange=None, **options):
    dispatcher = hmoe.Dispatcher(
        experts=experts, top_k=top_k, hidden=HIDDEN, exchange=exchange or hmoe.Exchange()
    )
    router = options.pop("router", nn.Linear(HIDDEN, experts + getattr(gate, "identity_experts", 0)))
    return hmoe.MoE(dispatcher, gate, router, Scaling(dispatcher), **options)


def dense(ids, weights, experts=EXPERTS):
    return weights.new_zeros(len(ids), experts).scatter_add(1, ids.long().clamp(min=0), weights)


def top(logits, k, of=None):
    """The weight of each expert: its value in `of`, or else the softmax over the top k."""
    best = logits.topk(k)
    weights = best.values.softmax(1) if of is None else of.gather(1, best.indices)
    return dense(best.indices, weights, logits.shape[1])


def k_top_1(z):
    return torch.cat([top(group, 1, group.softmax(1)) for group in z.chunk(2, 1)], 1)


def in_best_group(z):
    return z.softmax(1).view(-1, 2, 4).sum(2).argmax(1, keepdim=True) == torch.arange(EXPERTS) // 4


def sam(z):
    return top(z.masked_fill(~in_best_group(z), -math.inf), 2, z.softmax(1))


def alignment(z):
    kth = sam(z).topk(2).values[:, 1:]
    return ((z.softmax(1) - kth).relu() * ~in_best_group(z)).sum()


def balance(z, weights, k):
    return EXPERTS * (z.softmax(1).mean(0) * (weights > 0).sum(0)).sum() / (len(z) * k)


def first_choice(z):
    return balance(z, top(z, 1), 1)


def importance_and_load(z):
    return sum(each.var() / each.mean() ** 2 for each in (top(z, 2).sum(0), (top(z, 2) > 0).sum(0).float()))


def dense_to_sparse(z):
    weights = top(z, 3, (z / 0.5).softmax(1))
    return weights * (weights > 0.1)


def best_assignment(z):
    values = z.tolist()
    best = max(
        itertools.permutations(range(EXPERTS), TOKENS),
        key=lambda ids: sum(map(list.__getitem__, values, ids)),
    )
    return z.sigmoid() * functional.one_hot(torch.tensor(best), EXPERTS)


def no_loss(z):
    return z.new_zeros(())


DEFINITIONS = {
    "top_k": (hmoe.MIXTRAL, 2, lambda z: top(z, 2), lambda z: balance(z, top(z, 2), 2)),
    "callable": (
        lambda z: z.softmax(1).topk(3)[::-1],
        3,
        lambda z: top(z, 3, z.softmax(1)),
        lambda z: balance(z, top(z, 3), 3),
    ),
    "gshard": (gates.GShard(), 2, lambda z: top(z, 2), first_choice),
    "switch": (gates.Switch(0.1), 1, lambda z: top(z, 1, z.softmax(1)), first_choice),
    "noisy_top_k": (gates.NoisyTopK(), 2, lambda z: top(z, 2), importance_and_load),
    "k_top_1": (gates.KTop1(), 2, k_top_1, lambda z: balance(z, k_top_1(z), 2)),
    "sam": (gates.Sam(groups=2), 2, sam, alignment),
    "dense_to_sparse": (
        gates.DenseToSparse(0.5, 0.1),
        3,
        dense_to_sparse,
        lambda z: balance(z, dense_to_sparse(z), 3),
    ),
    "expert_choice": (
        gates.ExpertChoice(4),
        EXPERTS,
        lambda z: top(z.softmax(1).T, 3, z.softmax(1).T).T,
        no_loss,
    ),
    "balanced": (gates.Balanced(), 1, best_assignment, no_loss),
    "topology_aware": (gates.TopologyAware(), 2, lambda z: top(z, 2), first_choice),
    "swipe": (gates.Swipe(), 2, lambda z: top(z, 2), no_loss),
    "zero": (gates.Zero(), 2, lambda z: 0 * z + (torch.arange(EXPERTS) == 0), no_loss),
}


def output_of(tokens, weights):
    return tokens * (weights @ torch.arange(1.0, weights.shape[1] + 1))[:, None]


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_gate_and_its_loss_in_evaluation(name):
    gate, top_k, weights_of, loss_of = DEFINITIONS[name]
    layer, tokens = make_layer(gate, top_k).eval(), torch.randn(TOKENS, HIDDEN, requires_grad=True)
    output, routing = layer(tokens, return_routing=True)
    z = layer.router(tokens)
    got = output, routing.logits, routing.loss, routing.z_loss
    wanted = output_of(tokens, weights_of(z)), z, loss_of(z), z.logsumexp(1).square().mean()
    assert_close(
        *((*each, torch.autograd.grad(sum(t.sum() for t in each), tokens)) for each in (got, wanted))
    )
    assert routing.counts.tolist() == routing.ids[routing.ids >= 0].bincount(minlength=EXPERTS).tolist()


def test_the_hash_gate_needs_no_router():
    words, table = torch.tensor([[3, 1, 3], [0, 2, 1]]), torch.randint(EXPERTS, (4, 2))
    layer, tokens = make_layer(gates.Hash(seed=5), 2, router=None), torch.randn(2, 3, HIDDEN)
    assert_close(
        layer(tokens, token_ids=words, given_ids=table), tokens * (table[words] + 1).sum(2, keepdim=True)
    )
    ids = layer(tokens, token_ids=words, return_routing=True)[1].ids
    assert torch.equal(ids[0], ids[2]) and torch.equal(ids[1], ids[5]) and len(ids.unique(dim=0)) > 2


def test_a_gate_of_ones_own_may_take_the_tokens():
    class OwnGate(nn.Linear):
        def forward(self, tokens):
            return super().forward(tokens).softmax(1).topk(2)[::-1]

    layer, tokens = make_layer(OwnGate(HIDDEN, EXPERTS), 2, router=None), torch.randn(TOKENS, HIDDEN)
    assert_close(layer(tokens), output_of(tokens, dense(*layer.gate(tokens))))
    assert list(layer.state_dict()) == ["gate.weight", "gate.bias"]


def test_identity_experts_a_bias_and_a_mask():
    bias, mask = torch.linspace(0, 0.3, EXPERTS + 2), torch.arange(TOKENS) != 1
    layer, tokens = make_layer(hmoe.Gate(identity_experts=2), 3, bias=bias), torch.randn(TOKENS, HIDDEN)
    p = layer.router(tokens).softmax(1)
    weights = top(p + bias, 3, p) * mask[:, None]
    assert weights[:, EXPERTS:].any()
    expected = output_of(tokens, weights[:, :EXPERTS]) + tokens * weights[:, EXPERTS:].sum(1, keepdim=True)
    assert_close(layer(tokens, mask=mask), expected)


def test_in_training_gshard_keeps_a_second_choice_by_its_weight():
    logits = torch.tensor([[math.log(3), 0.0, -9.0]]).repeat(4000, 1)
    ids = hmoe.choose(logits, 2, gates.GShard(), training=True).ids
    assert abs((ids[:, 1] == 1).float().mean() - 2 * 0.25) < 0.04


def test_in_training_the_noise_has_its_spread_and_its_gradient():
    logits, noise = torch.zeros(4000, 2), torch.ones(4000, 2, requires_grad=True)
    got = hmoe.choose(logits, 2, gates.NoisyTopK(), noise_logits=noise, training=True, seed=3)
    weights = dense(got.ids, got.weights, 2)
    difference, spread = (weights[:, 0] / weights[:, 1]).log(), functional.softplus(torch.tensor(1.0)) + 0.01
    assert abs(difference.std() / (spread * math.sqrt(2)) - 1) < 0.05
    (gradient,) = torch.autograd.grad(difference.sum(), noise)
    assert_close(
        gradient.sum(1), difference.detach() / spread * torch.tensor(1.0).sigmoid(), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: make_layer(gates.GShard, 2), "gate is <class"),
        (lambda: make_layer(gates.GShard(), 2, router=None), "needs a router"),
        (lambda: make_layer(gates.GShard(), 2, bias=torch.ones(EXPERTS)), "only a Gate takes a bias"),
        (lambda: make_layer(hmoe.MIXTRAL, 2, capacity=hmoe.Capacity(experts=3)), "capacity is for 3 experts"),
        (lambda: make_layer(gates.Switch(), 2)(torch.ones(1, HIDDEN)), "k"),
        (lambda: make_layer(gates.NoisyTopK(), 2)(torch.ones(1, HIDDEN)), "noise_logits"),
        (
            lambda: hmoe.choose(torch.ones(1, 2), 1, gates.Switch(), bias=torch.ones(2)),
            "Switch takes no bias",
        ),
        (lambda: hmoe.choose(torch.ones(1, 2), 1, gates.Switch("much")), "jitter cannot be 'much'"),
        (lambda: hmoe.importance_and_load_loss(torch.ones(1, 2), 1, training=True), "the same seed"),
    ],
)
def test_misuse_names_its_cause(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse()


@pytest.mark.four_ranks
def test_with_the_whole_batch_capacity_counts_and_losses_cover_all_ranks():
    capacity = hmoe.Capacity(experts=EXPERTS, factor=0.5)
    layer = make_layer(hmoe.MIXTRAL, 2, capacity=capacity, whole_batch=True)
    tokens, own = (
        torch.randn(4 * TOKENS, HIDDEN),
        slice(TOKENS * dist.get_rank(), TOKENS * (dist.get_rank() + 1)),
    )
    output, routing = nn.parallel.DistributedDataParallel(layer)(tokens[own], return_routing=True)
    z = layer.router(tokens)
    chosen = top(z, 2) > 0
    assert_close(output, output_of(tokens, top(z, 2) * (chosen.cumsum(0) <= 3))[own])
    assert routing.counts.tolist() == chosen.sum(0).tolist()
    assert_close(routing.loss, loss := balance(z, chosen, 2))
    (averaged,) = torch.autograd.grad(routing.loss, layer.router.weight)
    dist.all_reduce(averaged.div_(4))
    assert_close(averaged, torch.autograd.grad(loss, layer.router.weight)[0])


@pytest.mark.four_ranks
def test_gates_that_depend_on_the_layout_get_it_from_the_dispatcher():
    router = nn.Linear(HIDDEN, EXPERTS)
    router.bias.data[:2] += 9  # rank 0's experts
    tokens = torch.randn(4, TOKENS, HIDDEN)[dist.get_rank()]
    layer = make_layer(gates.Swipe(), 2, router=router)
    for table in (layer.dispatcher.placement, hmoe.Placement(EXPERTS, [[0, 7], [1, 6], [2, 5], [3, 4]])):
        layer.dispatcher.set_placement(table)
        counts = layer(tokens, return_routing=True)[1].counts
        dist.all_reduce(counts)
        assert [counts[list(held)].sum() for held in table.experts_of_rank] == [2 * TOKENS] * 4

    layer = make_layer(gates.TopologyAware(0.5), 2, exchange=hmoe.Exchange(nodes=(0, 0, 1, 1)), router=router)
    ids = layer(tokens, return_routing=True)[1].ids
    assert (ids // 4 != dist.get_rank() // 2).sum() == (0 if dist.get_rank() < 2 else TOKENS // 2)


@pytest.mark.four_ranks
def test_one_seed_gives_each_rank_other_noise():
    layer = make_layer(gates.NoisyTopK(), 2, noise_router=nn.Linear(HIDDEN, EXPERTS), whole_batch=True)
    routing = layer(torch.ones(TOKENS, HIDDEN), return_routing=True)[1]
    everyone = [None] * 4
    dist.all_gather_object(everyone, str(routing.weights.tolist()))
    assert len(set(everyone)) == 4
    assert torch.autograd.grad(routing.loss, layer.noise_router.weight)[0].any()
