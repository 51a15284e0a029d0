"""The checks of the weights catch mistakes before any output, raise no false alarm, and send nothing."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from comparisons import check_same_weights
from model_pairs import HIDDEN, INNER, PAIRS, OwnExperts, built, logits_of, with_separate_modules
from small_models import random_model, text_of
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from training_steps import backward_on_own_text, check_logits, train_both

import hmoe_torch as hmoe
from hmoe_torch.nn.schedule import PERIOD
from hmoe_torch.ops.exchange import Links

pytestmark = pytest.mark.four_ranks

COPIES = "hmoe: ranks 0 and 1 hold the same values .* one seed.* check_weights=False"
DRIFT = "should be the same on all ranks.* check_weights=False"
ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)


def layer_from_one_seed(**options):
    torch.manual_seed(0)
    experts = hmoe.SwiGLUExperts(torch.randn(2, 2 * INNER, HIDDEN), torch.randn(2, HIDDEN, INNER))
    dispatcher = hmoe.Dispatcher(experts=8, top_k=2, hidden=HIDDEN)
    return hmoe.MoE(dispatcher, hmoe.MIXTRAL, nn.Linear(HIDDEN, 8), experts, **options)


def test_experts_from_one_seed_are_refused_until_they_are_initialised_in_the_layer():
    layer, tokens = layer_from_one_seed(), torch.ones(3, HIDDEN)
    with pytest.raises(ValueError, match=COPIES):
        layer(tokens)
    layer_from_one_seed(check_weights=False)(tokens)
    for parameter in layer.experts.parameters():
        nn.init.normal_(parameter)
    for _ in range(5):
        layer(tokens)
    nn.init.normal_(layer.experts.down.to_local())
    with pytest.raises(ValueError, match=COPIES):
        layer(tokens)


@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_routers_from_different_seeds_are_refused(pair):
    _, split = PAIRS[pair](seed=dist.get_rank() // 3)
    with pytest.raises(ValueError, match=f"(router|gate).weight {DRIFT}"):
        logits_of(split, text_of(0))


def test_local_sgd_needs_one_argument():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for step in range(2):
            backward_on_own_text(model, step)
            optimizer.step()

    with pytest.raises(ValueError, match=DRIFT):
        train(PAIRS["moe"]()[1])
    train(PAIRS["moe"](layer_options={"check_weights": False})[1])
    train(PAIRS["swapped"](check_weights=False)[1])


@torch.no_grad()
def test_later_checks_send_nothing_and_see_a_change_that_nothing_announced(monkeypatch, calls_made):
    _, split = PAIRS["swapped"]()
    gathers, gather = [], Links.gather
    logits_of(split, text_of(0, 1))
    monkeypatch.setattr(Links, "gather", lambda *arguments: gathers.append(1) or gather(*arguments))
    for _ in range(8):
        logits_of(split, text_of(0, 1))
    assert not gathers
    split.model.embed_tokens.weight.data.mul_(1 + dist.get_rank() / 100)
    with pytest.raises(ValueError, match=f"embed_tokens.weight {DRIFT}"):
        for _ in range(PERIOD):
            logits_of(split, text_of(0, 1))


def test_one_rank_may_load_alone():
    whole, split = PAIRS["moe"]()
    for turn in range(7):
        if dist.get_rank() == 2 and turn == 5:
            split.load_state_dict(whole.state_dict())
        check_logits(split, whole)


@pytest.mark.parametrize("shards", [1, 2])
def test_upcycling_is_no_fault(shards):
    """With two shards, a dense layer is cut in two, and each rank holds a copy of both halves."""
    whole = random_model(use_cache=False)
    with torch.no_grad():
        for name, parameter in whole.named_parameters():
            if ".experts." in name:
                parameter.copy_(parameter[:shards].repeat(8 // shards, 1, 1))
    swapped, loaded = copy.deepcopy(whole), random_model(seed=1, use_cache=False)
    for model in (swapped, loaded):
        hmoe.swap_moe_blocks(model)
    loaded.load_state_dict(whole.state_dict())
    check_logits(loaded, whole)
    train_both(whole, DistributedDataParallel(swapped), partial(torch.optim.SGD, lr=0.1), steps=3)
    check_same_weights(whole, swapped)


@pytest.mark.parametrize("experts", [8, 4])
def test_upcycling_separate_modules_is_no_fault(experts):
    whole, split = with_separate_modules(experts=experts)
    dense = nn.Linear(HIDDEN, HIDDEN).state_dict()
    for layer in (*whole.layers, *split.layers):
        for expert in layer.experts:
            expert.load_state_dict(dense)
    train_both(whole, DistributedDataParallel(split), ADAMW, steps=3)
    check_logits(split, whole)


@pytest.mark.parametrize("by_hand", [False, True])
def test_tensor_parallel_weights_are_no_fault(by_hand):
    torch.manual_seed(dist.get_rank() if by_hand else 0)
    shared = nn.Sequential(nn.Linear(HIDDEN, 8), nn.Linear(8, HIDDEN))
    nn.init.zeros_(shared[0].bias)
    if not by_hand:
        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
        parallelize_module(shared, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    layer = PAIRS["moe"](layer_options={"shared_expert": shared})[1].layers[0]
    optimizer, before = torch.optim.SGD(shared.parameters(), lr=0.1), shared[0].bias.clone()
    for _ in range(3):
        layer(torch.ones(3, HIDDEN)).square().mean().backward()
        optimizer.step()
    assert not torch.equal(shared[0].bias, before)


def test_a_routers_own_statistics_are_no_fault():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(HIDDEN, 8)
            self.register_buffer("tokens_per_expert", torch.zeros(8))

        def forward(self, tokens):
            logits = super().forward(tokens)
            self.tokens_per_expert += logits.argmax(1).bincount(minlength=8)
            return logits

    whole, split = PAIRS["moe"]()
    split.layers[0].router = Counting()
    split.layers[0].router.load_state_dict(whole.layers[0].router.state_dict(), strict=False)
    check_logits(split, whole)


def test_routing_biases_that_differ_are_refused():
    _, split = PAIRS["moe"](layer_options={"bias": torch.arange(8.0) * dist.get_rank()})
    with pytest.raises(ValueError, match=f"bias {DRIFT}"):
        logits_of(split, text_of(0))


def test_values_too_few_to_tell_experts_apart_are_no_fault():
    class Scaled(OwnExperts):
        def __init__(self, gate_up, down):
            super().__init__(gate_up, down)
            self.scales = nn.Parameter(torch.tensor([1e-3, -1e-3]))  # as after Adam's first step from zero

    whole, split = built(hmoe.MoE, Scaled)()
    check_logits(split, whole)


def test_replicas_that_differ_are_refused():
    whole, split = PAIRS["moe"](spare_slots=1)
    hmoe.place_experts(split, hmoe.Placement(8, [[0, 1], [2, 3], [4, 5], [6, 7, 0]]))
    check_logits(split, whole)
    torch.manual_seed(dist.get_rank())
    nn.init.normal_(split.layers[0].experts.down)
    with pytest.raises(ValueError, match="the replicas of expert 0 on ranks 0 and 3 differ in down"):
        for _ in range(2):
            logits_of(split, text_of(0))
