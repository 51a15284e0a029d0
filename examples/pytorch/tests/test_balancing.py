"""Capacity and the losses, against transformers' losses and their definitions in plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

import hmoe_torch as hmoe

TOKENS, EXPERTS, TOP_K = 24, 8, 2
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "whole": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([])},
}


@pytest.fixture(name="logits")
def skewed_logits():
    torch.manual_seed(0)
    return (torch.randn(TOKENS, EXPERTS) + torch.linspace(2, 0, EXPERTS)).requires_grad_()


def assert_same_both_ways(got, wanted, logits):
    direction = torch.randn_like(got)
    assert_close(*((y, *torch.autograd.grad(y, logits, direction, retain_graph=True)) for y in (got, wanted)))


@pytest.mark.parametrize("keep", ["token_order", "choice_order", "highest_weight"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_capacity_keeps_the_head_of_each_queue(logits, keep, renormalize):
    weights, ids = logits.softmax(1).topk(TOP_K)
    queue = [(token, j) for token in range(TOKENS) for j in range(TOP_K)]
    queue.sort(
        key={"token_order": None, "choice_order": lambda c: c[1], "highest_weight": lambda c: -weights[c]}[
            keep
        ]
    )
    kept, room = torch.zeros_like(ids, dtype=torch.bool), [TOKENS * TOP_K // EXPERTS] * EXPERTS
    for choice in queue:
        kept[choice] = room[ids[choice]] > 0
        room[ids[choice]] -= 1
    wanted = weights * kept
    if renormalize:
        wanted = wanted / wanted.sum(1, keepdim=True).masked_fill(~kept.any(1, keepdim=True), 1)

    capacity = hmoe.Capacity(experts=EXPERTS, keep=keep, renormalize_after_drop=renormalize)
    got_ids, got = hmoe.apply_capacity(ids, weights, capacity)
    assert not kept.all()
    assert got_ids.tolist() == ids.masked_fill(~kept, -1).tolist()
    assert_same_both_ways(got, wanted, logits)


def test_the_losses_are_those_of_transformers(logits):
    for mask in (None, (torch.arange(TOKENS) % 5).view(2, -1).clamp(max=1)):
        got = hmoe.balance_loss(logits, TOP_K, formula="all_choices_times_k", mask=mask)
        assert_same_both_ways(got, load_balancing_loss_func((logits,), EXPERTS, TOP_K, mask), logits)
    assert_same_both_ways(hmoe.z_loss(logits), router_z_loss_func(logits[None]), logits)


def test_the_balance_loss_counts_routed_ids_over_micro_batches(logits):
    counts = torch.zeros(EXPERTS + 1, dtype=torch.int64)
    ids, _ = hmoe.route(logits, TOP_K, hmoe.DEEPSEEK_V4, torch.linspace(0, 1, EXPERTS))
    got, wanted = [], []
    for first, end in ((0, 5), (5, 17), (17, TOKENS)):
        own = logits[first:end]
        arrays = {"routed_ids": ids[first:end], "earlier_counts": counts, "running_counts": counts}
        got.append(hmoe.balance_loss(own, TOP_K, score="sqrt_softplus", **arrays))
        scores = torch.nn.functional.softplus(own).sqrt()
        picks = ids[:end].flatten().bincount(minlength=EXPERTS)
        wanted.append(EXPERTS * ((scores / scores.sum(1, keepdim=True)).mean(0) * picks).sum() / picks.sum())
        assert counts.tolist() == [*picks.tolist(), end]
    assert_same_both_ways(torch.stack(got), torch.stack(wanted), logits)


@pytest.mark.parametrize("backward_at_once", [True, False])
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpointed_micro_batch_counts_once(logits, options, backward_at_once):
    def results(run):
        counts, leaf, losses = (
            torch.zeros(EXPERTS + 1, dtype=torch.int64),
            logits.detach().requires_grad_(),
            [],
        )

        def squared_loss(some):
            return hmoe.balance_loss(some, TOP_K, earlier_counts=counts, running_counts=counts) ** 2

        for first, end in ((0, 5), (5, 17), (0, 5), (17, TOKENS)):
            losses.append(run(squared_loss, leaf[first:end]))
            if backward_at_once:
                losses[-1].backward()
        if not backward_at_once:
            sum(losses).backward()
        return counts, leaf.grad

    counts, gradient = results(lambda loss, some: checkpoint(loss, some, **options))
    seen = torch.cat([logits, logits[:5]]).topk(TOP_K).indices
    assert counts.tolist() == [*seen.flatten().bincount(minlength=EXPERTS).tolist(), len(seen)]
    assert_close(gradient, results(lambda loss, some: loss(some))[1])


def test_the_bias_moves_towards_an_even_load():
    loads = hmoe.count_experts(torch.tensor([[0, 1], [0, -1], [0, 3], [3, 1], [-1, 0]]), 4)
    assert loads.tolist() == [4, 2, 0, 2]
    hmoe.update_bias(bias := torch.ones(4), loads, 0.25)
    assert bias.tolist() == [0.75, 1, 1.25, 1]


def test_bad_options_are_named(logits):
    with pytest.raises(ValueError, match="formula is 'switch'"):
        hmoe.balance_loss(logits, TOP_K, formula="switch")
    with pytest.raises(ValueError, match="earlier_counts has the wrong dtype"):
        hmoe.balance_loss(logits, TOP_K, earlier_counts=torch.zeros(EXPERTS + 1))
    with pytest.raises(ValueError, match="factor"):
        hmoe.apply_capacity(
            *hmoe.route(logits, TOP_K, hmoe.MIXTRAL), hmoe.Capacity(experts=EXPERTS, factor=-1)
        )


@pytest.mark.four_ranks
def test_ranks_get_what_one_rank_holding_the_batch_would(logits):
    def results(some, ranks):
        ids, weights = hmoe.route(some, TOP_K, hmoe.MIXTRAL)
        capacity = hmoe.Capacity(experts=EXPERTS, keep="highest_weight")
        kept_ids, kept = hmoe.apply_capacity(ids, weights, capacity, ranks)
        loss = hmoe.balance_loss(some, TOP_K, routed_ids=ids, ranks=ranks) + hmoe.z_loss(some, ranks=ranks)
        return loss, kept_ids, kept, *torch.autograd.grad(loss + kept.square().sum(), some)

    starts = [0, 3, 3, 14, TOKENS]
    own = slice(starts[dist.get_rank()], starts[dist.get_rank() + 1])
    loss, *by_token = results(logits, None)
    assert_close(
        results(logits[own], hmoe.Communicator()), (loss, *(whole[own] for whole in by_token)), rtol=0, atol=0
    )
