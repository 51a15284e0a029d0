"""The gates, forward and backward, against the routers of transformers' own models."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek_v4
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.kolibri1 import modeling_kolibri1 as kolibri1
from transformers.models.longcat_flash import modeling_longcat_flash as longcat_flash
from transformers.models.phimoe import modeling_phimoe as phimoe
from transformers.models.zaya import modeling_zaya as zaya

import hmoe_torch as hmoe

TOKENS, HIDDEN = 50, 16
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def seeded_on_each_device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def by_expert(ids, weights, experts):
    """The same whatever the order of a token's choices."""
    return weights.new_zeros(len(ids), experts).scatter_add(1, ids.long().clamp(min=0), weights)


def assert_same_both_ways(got, wanted, inputs):
    direction = torch.randn_like(got)
    results = [(y, *torch.autograd.grad(y, inputs, direction, retain_graph=True)) for y in (got, wanted)]
    assert_close(*results, rtol=1e-4, atol=1e-5)


def assert_same_routing(got, wanted, logits, *parameters):
    """Each is ids and then weights."""
    dense = [by_expert(*routing[:2], logits.shape[1]) for routing in (got, wanted)]
    assert torch.equal(dense[0] != 0, dense[1] != 0)
    assert_same_both_ways(*dense, [logits, *parameters])


def test_deepseek_v4():
    router = randomised(deepseek_v4.DeepseekV4TopKRouter(deepseek_v4.DeepseekV4Config(hidden_size=HIDDEN)))
    bias = router.e_score_correction_bias.normal_(std=0.3)
    logits, weights, ids = router(torch.randn(TOKENS, HIDDEN))
    assert_same_routing(hmoe.route(logits, router.top_k, hmoe.DEEPSEEK_V4, bias), (ids, weights), logits)


def test_the_first_layers_of_deepseek_v4():
    config = deepseek_v4.DeepseekV4Config(hidden_size=HIDDEN, vocab_size=30)
    router = randomised(deepseek_v4.DeepseekV4HashRouter(config))
    table, words = router.tid2eid.random_(router.num_experts), torch.randint(30, (5, TOKENS // 5))
    table[:3] = 0  # as a new model has them
    logits, weights, ids = router(torch.randn(TOKENS, HIDDEN), words)
    for arrays in ({"given_ids": table, "token_ids": words}, {"given_ids": ids}):
        got = hmoe.choose(logits, router.top_k, hmoe.DEEPSEEK_V4, **arrays)
        assert got.ids.tolist() == ids.tolist()
        assert_same_both_ways(got.weights, weights, [logits])


@pytest.mark.parametrize("renormalize", [False, True])
def test_kolibri1(renormalize):
    config = kolibri1.Kolibri1Config(hidden_size=HIDDEN, norm_topk_prob=renormalize)
    router = randomised(kolibri1.Kolibri1TopKRouter(config))
    bias = router.e_score_correction_bias.normal_()
    logits, weights, ids = router(torch.randn(TOKENS, HIDDEN))
    got = hmoe.route(logits, router.top_k, dataclasses.replace(hmoe.KOLIBRI1, renormalize=renormalize), bias)
    assert got[0].tolist() == ids.tolist()
    assert_same_both_ways(got[1], weights, [logits])


def test_gemma4():
    config = SimpleNamespace(hidden_size=HIDDEN, rms_norm_eps=1e-6, num_experts=128, top_k_experts=8)
    router, seen = randomised(gemma4.Gemma4TextRouter(config)), []
    router.proj.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
    _, weights, ids = router(torch.randn(TOKENS, HIDDEN))
    got = hmoe.choose(seen[0], 8, hmoe.GEMMA4, expert_scales=router.per_expert_scale)
    assert_same_routing(got, (ids, weights), seen[0], router.per_expert_scale)


def test_a_layer_of_longcat_flash():
    config = longcat_flash.LongcatFlashConfig(hidden_size=HIDDEN, expert_ffn_hidden_size=4)
    block = randomised(longcat_flash.LongcatFlashMoE(config))
    router, experts = block.router, block.experts
    bias = router.e_score_correction_bias.normal_(std=0.01)
    x = torch.randn(TOKENS, HIDDEN, requires_grad=True)

    got = hmoe.choose(router.classifier(x), router.top_k, hmoe.LONGCAT_FLASH, bias=bias)
    dispatcher = hmoe.Dispatcher(
        experts=experts.num_experts, top_k=router.top_k, hidden=HIDDEN, device=x.device
    )
    plan = dispatcher.plan(got.ids, got.weights)
    own = hmoe.SwiGLUExperts(experts.gate_up_proj.detach(), experts.down_proj.detach(), dispatcher=dispatcher)
    y = hmoe.combine(plan, own(hmoe.dispatch(plan, x), plan), addend=x * got.identity_weights[:, None])

    ids = router(x)[2]
    assert got.chosen_ids.sort().values.tolist() == ids.sort().values.tolist()
    assert sum(plan.host_counts) == (ids < experts.num_experts).sum() < ids.numel()
    wanted = block(x)
    bias.neg_()  # the backward pass must not choose again
    assert_same_both_ways(y, wanted, [x, router.classifier.weight])


def test_zaya1():
    router = randomised(zaya.ZayaRouter(zaya.ZayaConfig(hidden_size=HIDDEN, router_hidden_size=8), 0))
    bias = router.balancing_biases.normal_(std=0.05)
    x = torch.randn(1, TOKENS, HIDDEN)
    values = router(x)[0].detach().softmax(1) + bias
    bias[-1] += (values[:, :-1].amax(1) - values[:, -1]).quantile(0.5)  # so that half of the tokens skip
    seen = []
    router.router_mlp.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
    _, weights, ids, _ = router(x)
    got_ids, got_weights = hmoe.route(seen[0][0], 1, hmoe.ZAYA1, bias)
    assert 0 < (weights == 0).sum() < TOKENS
    assert got_ids.tolist() == ids.masked_fill(weights == 0, -1).tolist()
    assert_same_both_ways(got_weights, weights, seen)


@pytest.mark.parametrize("jitter", [0.01, 0.3])
def test_phi_moe_in_evaluation(jitter):
    logits = (torch.randn(400, 16) + 2 * torch.randn(400, 1)).requires_grad_()
    weights, ids = phimoe.sparsemixer(logits, jitter, training=False)
    got = hmoe.sparsemixer(logits, jitter)
    assert got[0].tolist() == ids.tolist()
    assert_same_both_ways(got[1], weights, [logits])


def test_phi_moe_in_training_has_the_same_outcomes_as_often():
    draws = 20_000
    outcomes = []
    for ours in (True, False):
        logits = torch.tensor([2.0, 1.5, 1.0, 0.7, -3.0]).repeat(draws, 1).requires_grad_()
        ids, weights = (
            hmoe.sparsemixer(logits, 0.3, training=True)
            if ours
            else phimoe.sparsemixer(logits, 0.3, training=True)[::-1]
        )
        (gradient,) = torch.autograd.grad(weights, logits, torch.tensor([1.0, -2.0]).expand(draws, 2))
        # A token's ids and weights say how it drew, and so fix its gradient.
        rows = torch.cat([ids.float(), weights.detach(), gradient], dim=1)
        _, kind, counts = rows[:, :4].unique(dim=0, return_inverse=True, return_counts=True)
        outcomes.append((rows.new_zeros(len(counts), rows.shape[1]).index_copy(0, kind, rows), counts))
    (got, got_counts), (wanted, wanted_counts) = outcomes
    assert len(wanted) > 10
    assert_close(got, wanted)
    assert ((got_counts - wanted_counts).abs() < 4 * (got_counts + wanted_counts).sqrt()).all()


def test_sparsemixer_draws_again_in_a_recomputation_and_on_other_ranks():
    logits = (torch.randn(TOKENS, 8) + 3).requires_grad_()

    def weights_of(some, **options):
        return hmoe.sparsemixer(some, 0.3, training=True, **options)[1]

    torch.manual_seed(1)
    first = weights_of(logits)
    assert not torch.equal(weights_of(logits), first)
    torch.manual_seed(1)
    assert_same_both_ways(checkpoint(weights_of, logits, use_reentrant=False), first, [logits])
    assert torch.equal(weights_of(logits[9:], seed=4, first_token=9), weights_of(logits, seed=4)[9:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_logits_padding_and_empty_batches(dtype):
    logits = torch.randn(4, 6, dtype=dtype, requires_grad=True)
    scales = torch.randn(6, dtype=dtype, requires_grad=True)
    mask = torch.tensor([[True, False], [True, True]])
    got = hmoe.choose(logits, 2, hmoe.GEMMA4, expert_scales=scales, mask=mask)
    best = logits.float().topk(2)
    wanted = best.values.softmax(1) * scales.float()[best.indices] * mask.view(4, 1)
    assert got.ids[1].tolist() == got.chosen_ids[1].tolist() == [-1, -1]
    assert_close(got.weights, wanted)
    assert_close(*(torch.autograd.grad(y.sum(), [logits, scales]) for y in (got.weights, wanted)))
    assert hmoe.sparsemixer(logits, mask=mask)[0][1].tolist() == [-1, -1]
    empty = hmoe.choose(logits[:0], 2, hmoe.Gate(identity_experts=1), expert_scales=scales)
    assert not torch.autograd.grad(empty.weights.sum(), scales)[0].any()


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"given_ids": [[0.0]]}, "must hold integers"),
        ({"given_ids": [[0, 1]]}, "given_ids has the shape"),
        ({"token_ids": [0]}, "not given_ids"),
        ({"expert_scales": [1.0]}, "expert_scales has 1 elements"),
        ({"mask": [0.0]}, "additive mask"),
    ],
)
def test_bad_arrays_are_named(arrays, phrase):
    with pytest.raises(ValueError, match=phrase):
        hmoe.choose(
            torch.zeros(1, 3), 1, hmoe.GEMMA4, **{name: torch.tensor(v) for name, v in arrays.items()}
        )


def test_route_cannot_lose_identity_weights_and_wide_ids_do_not_wrap():
    logits = torch.zeros(1, 300, device="cpu")
    with pytest.raises(ValueError, match="identity_weights"):
        hmoe.route(logits, 1, hmoe.LONGCAT_FLASH)
    with pytest.raises(ValueError, match="given_ids has 2147483647"):
        hmoe.choose(logits, 1, hmoe.GEMMA4, given_ids=torch.tensor([[2**32]], device="cpu"))
