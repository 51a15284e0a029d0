"""The calls that plan on the way, against their definition, and the path that layers choose. On 4 ranks."""

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near
from model_pairs import PAIRS, logits_of
from small_models import text_of
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

RANKS, EXPERTS, TOP_K, HIDDEN = 4, 8, 3, 10
CALLS = ["dispatch", "dispatch_tokens", "dispatch_shared"]
TWO_NODES = hmoe.Exchange(algorithm="rail", nodes=(0, 0, 1, 1), windows=False)


def make_dispatcher(**options):
    return hmoe.Dispatcher(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, **options)


def batch_of(seed, count):
    """Some choices go nowhere, and some tokens choose an expert twice."""
    torch.manual_seed(seed)
    ids = torch.randint(-1, EXPERTS, (count, TOP_K))
    return ids, torch.rand(count, TOP_K, requires_grad=True), torch.randn(count, HIDDEN, requires_grad=True)


def layer(dispatcher, call, ids, weights, tokens):
    """Expert e multiplies by e + 1, and the tokens are added."""
    got = getattr(dispatcher, call)(ids, weights, tokens)
    factors = torch.tensor(dispatcher.local_experts) + 1
    if call == "dispatch_tokens":
        slopes = (got.weights * factors[got.slots]).sum(1, keepdim=True)
        return hmoe.combine_tokens(got.plan, got.rows * slopes, tokens)
    return hmoe.combine(got.plan, got.rows * factors.repeat_interleave(got.plan.counts)[:, None], tokens)


def definition(ids, weights, tokens):
    return tokens * (weights * (ids + 1)).sum(1, keepdim=True) + tokens


@pytest.mark.parametrize("exchange", [hmoe.Exchange(), TWO_NODES], ids=["windows", "messages"])
def test_each_call_matches_its_definition_as_the_dispatcher_grows(exchange):
    dispatcher, rank = make_dispatcher(exchange=exchange), dist.get_rank()
    for call, longest in zip(CALLS, (70, 140, 280), strict=True):
        for count in (2, longest):
            own = (0, count) if call == "dispatch_shared" else (rank, [0, 1, count, 5][rank])
            ids, *inputs = batch_of(*own)
            direction = torch.randn_like(inputs[1])
            outputs = layer(dispatcher, call, ids, *inputs), definition(ids, *inputs)
            assert_close(
                *((y, *torch.autograd.grad(y, inputs, direction)) for y in outputs), atol=1e-4, rtol=0
            )
            with torch.no_grad():
                assert torch.equal(layer(dispatcher, call, ids, *inputs), outputs[0])


@pytest.mark.parametrize("path", ["planned", "dispatch"])
@pytest.mark.parametrize("weighting", ["output", "input", "expert"])
def test_each_row_has_its_weight_and_slot_wherever_the_weights_apply(weighting, path):
    dispatcher = make_dispatcher(weighting=weighting, row_alignment=4)
    ids, *inputs = batch_of(dist.get_rank(), 5)
    weights, tokens = inputs
    if path == "planned":
        rows = hmoe.dispatch(plan := dispatcher.plan(ids, weights), tokens)
    else:
        plan, rows = dispatcher.dispatch(ids, weights, tokens)

    all_ids, all_weights, _ = map(torch.cat, zip(*(batch_of(rank, 5) for rank in range(RANKS)), strict=True))
    slots, expected = [], []
    for slot, expert in enumerate(dispatcher.local_experts):
        own = all_weights[all_ids == expert].tolist()
        slots, expected = (
            slots + [slot] * len(own) + [-1] * (-len(own) % 4),
            expected + own + [0] * (-len(own) % 4),
        )
    assert (plan.row_slots.tolist(), plan.row_weights.tolist()) == (slots, expected)

    factors = (torch.tensor(dispatcher.local_experts) + 1)[plan.row_slots]
    output = hmoe.combine(
        plan, rows * (factors * (plan.row_weights if weighting == "expert" else 1))[:, None], tokens
    )
    assert_close(*((y, *torch.autograd.grad(y.sum(), inputs)) for y in (output, definition(ids, *inputs))))


@pytest.mark.parametrize("exchange", [hmoe.Exchange(), TWO_NODES], ids=["windows", "messages"])
@pytest.mark.parametrize("gradients", [True, False])
def test_split_calls_of_three_batches_in_flight_together(exchange, gradients):
    dispatcher = make_dispatcher(exchange=exchange, max_tokens=8, inboxes=5)
    batches = [batch_of(RANKS * number + dist.get_rank(), 5) for number in range(3)]
    factors = torch.tensor(dispatcher.local_experts) + 1
    with torch.set_grad_enabled(gradients):
        plan = dispatcher.plan(*batches[0][:2])
        begun = hmoe.begin_dispatch(plan, batches[0][2]), dispatcher.begin_dispatch(*batches[1])
        by_token = dispatcher.begin_dispatch_tokens(*batches[2])
        inboxes, got = [(plan, begun[0].wait()), begun[1].wait()], by_token.wait()
        results = [(plan, rows * factors[plan.row_slots, None]) for plan, rows in inboxes]
        results.append((got.plan, got.rows * (got.weights * factors[got.slots]).sum(1, keepdim=True)))
        back = [hmoe.begin_combine(*result, batch[2]) for result, batch in zip(results, batches, strict=True)]
        outputs = [each.wait() for each in back]
    for output, (ids, *inputs) in zip(outputs, batches, strict=True):
        assert_close(output, expected := definition(ids, *inputs))
        if gradients:
            assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (output, expected)))
    with pytest.raises(ValueError, match="already waited for"):
        back[0].wait()


@torch.no_grad()
def test_a_split_call_returns_before_its_peers_come_and_may_be_dropped():
    dispatcher, batch = make_dispatcher(exchange=TWO_NODES, max_tokens=8), batch_of(dist.get_rank(), 5)
    plan = dispatcher.plan(*batch[:2])
    expected = hmoe.dispatch(plan, batch[2]).clone()
    if dist.get_rank() != 0:
        dist.barrier()
    pending = hmoe.begin_dispatch(plan, batch[2])
    if dist.get_rank() == 0:
        dist.barrier()
    assert torch.equal(pending.wait(), expected)
    hmoe.begin_dispatch(plan, batch[2])
    assert torch.equal(hmoe.dispatch(plan, batch[2]), expected)
    with pytest.raises(ValueError, match="cannot grow in a split call"):
        make_dispatcher().begin_dispatch(*batch)


@torch.no_grad()
def test_tokens_arrive_once_by_source_with_their_choices():
    got = make_dispatcher().dispatch_tokens(*batch_of(dist.get_rank(), 6))
    ids, weights, tokens = map(torch.cat, zip(*(batch_of(rank, 6) for rank in range(RANKS)), strict=True))
    here = ids // 2 == dist.get_rank()
    came = here.any(1)
    assert torch.equal(got.rows, tokens[came])
    assert got.slots.tolist() == torch.where(here, ids % 2, -1)[came].tolist()
    assert torch.equal(got.weights, (weights * here)[came])


def test_bad_input_raises_on_all_and_leaves_the_dispatcher_usable():
    dispatcher, odd = make_dispatcher(), dist.get_rank() == 2
    ids, weights, tokens = batch_of(0, 4)
    for call in ("dispatch", "dispatch_tokens"):
        with pytest.raises(ValueError, match="on rank 2 .*tokens are torch.float64"):
            layer(dispatcher, call, ids, weights, tokens.double() if odd else tokens)
        with pytest.raises(ValueError, match="on rank 2 .*is 77"):
            layer(dispatcher, call, ids.clamp(min=77) if odd else ids, weights, tokens)
    with pytest.raises(ValueError, match="ranks disagree on the routing"):
        layer(dispatcher, "dispatch_shared", ids, weights + odd, tokens)
    for bad, cause in (
        ((ids.float(), weights, tokens), "rank 2"),
        ((ids, weights, tokens + 1), "ranks disagree on the tokens"),
        (batch_of(0, 100), "rank"),
    ):
        with pytest.raises(ValueError, match=cause):
            layer(dispatcher, "dispatch_shared", *(bad if odd else (ids, weights, tokens)))
    for call in CALLS:
        assert_close(layer(dispatcher, call, ids, weights, tokens), definition(ids, weights, tokens))


def test_a_direct_call_works_under_checkpointing():
    dispatcher = make_dispatcher()
    ids, *inputs = batch_of(dist.get_rank(), 3)
    for call in ("dispatch", "dispatch_tokens"):
        output = checkpoint(layer, dispatcher, call, ids, *inputs, use_reentrant=False)
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (output, definition(ids, *inputs))))


@pytest.mark.parametrize(("options", "expected"), [({}, "direct"), ({"path": "planned"}, "planned")])
def test_layers_take_one_path_whatever_their_mode(options, expected, calls_made):
    whole, split = PAIRS["swapped"](**options)
    text = text_of(dist.get_rank())
    assert_near(logits_of(split.train(dist.get_rank() % 2 == 0), text), logits_of(whole, text))
    assert calls_made == [expected] * 2
    with pytest.raises(ValueError, match="path is 'shared'; it must be one of"):
        make_dispatcher(path="shared")
