"""Quantised dispatch and combine between ranks, with their gradients. On 4 ranks, as one node or as two."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

EXPERTS, TOP_K, HIDDEN = 8, 2, 50
CALLS = ["planned", "dispatch", "dispatch_tokens", "dispatch_shared"]
ONE_NODE = hmoe.Exchange()
TWO_NODES = hmoe.Exchange(algorithm="rail", nodes=(0, 0, 1, 1), windows=False)
ON_BOTH = pytest.mark.parametrize("exchange", [ONE_NODE, TWO_NODES], ids=["windows", "messages"])


def make_dispatcher(exchange, **options):
    return hmoe.Dispatcher(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, exchange=exchange, **options)


def batch_for(call, counts=(0, 1, 9, 5)):
    rank = 2 if call == "dispatch_shared" else dist.get_rank()
    torch.manual_seed(rank)
    ids = torch.randint(-1, EXPERTS, (counts[rank], TOP_K))
    return ids, torch.rand(ids.shape, requires_grad=True), torch.randn(len(ids), HIDDEN, requires_grad=True)


def through_fp8(rows):
    """Rows of one block, as they are after `fp8`, with the gradient of the identity."""
    largest = rows.detach().abs().amax(1, keepdim=True).clamp(min=2.0**-100)
    codes = (rows.detach() * (torch.tensor(448.0) / largest)).to(torch.float8_e4m3fn)
    return codes.float() * (largest / 448) + (rows - rows.detach())


def layer(dispatcher, call, ids, weights, sent, between_nodes=None):
    """Expert e multiplies by e + 1."""
    if call == "planned":
        plan = dispatcher.plan(ids, weights)
        got = hmoe.Inbox(plan, hmoe.dispatch(plan, sent))
    else:
        got = getattr(dispatcher, call)(ids, weights, sent)
    rows = dispatcher.decode(got.rows) if isinstance(got.rows, hmoe.CodedRows) else got.rows
    factors = torch.tensor(dispatcher.local_experts) + 1
    if call == "dispatch_tokens":
        slopes = (got.weights * factors[got.slots]).sum(1, keepdim=True)
        return hmoe.combine_tokens(got.plan, rows * slopes, between_nodes=between_nodes)
    slopes = factors.repeat_interleave(got.plan.counts)[:, None]
    return hmoe.combine(got.plan, rows * slopes, between_nodes=between_nodes)


def definition(ids, weights, tokens):
    return tokens * (weights * (ids + 1)).sum(1, keepdim=True)


def assert_same_with_gradients(output, expected, inputs):
    direction = torch.randn_like(output)
    results = ((y, *torch.autograd.grad(y, inputs, direction)) for y in (output, expected))
    assert_close(*results, atol=1e-4, rtol=1e-5)


@ON_BOTH
@pytest.mark.parametrize("call", CALLS)
def test_gradients_pass_straight_through_as_the_dispatcher_grows(exchange, call):
    dispatcher = make_dispatcher(exchange)
    for counts in ((0, 1, 9, 5), (3, 0, 70, 1)):
        ids, weights, tokens = batch_for(call, counts)
        output = layer(dispatcher, call, ids, weights, hmoe.quantize(tokens, "fp8", decode=True))
        assert_same_with_gradients(output, definition(ids, weights, through_fp8(tokens)), (weights, tokens))
        output = layer(dispatcher, call, ids, weights, hmoe.quantize(tokens, "fp8"))
        assert_same_with_gradients(output, definition(ids, weights, through_fp8(tokens)), (weights,))


@ON_BOTH
def test_a_combine_rounds_only_the_sums_that_cross_nodes(exchange):
    dispatcher, node = make_dispatcher(exchange), dist.get_rank() // 2
    for call in CALLS:
        ids, weights, tokens = batch_for(call)
        ids[:, 0], ids[:, 1] = ids[:, 0] % 4, ids[:, 1] % 4 + 4  # one term from each node
        terms = [definition(ids[:, [each]], weights[:, [each]], tokens) for each in (0, 1)]
        for each in (0, 1):
            if exchange is TWO_NODES and (each != node or call == "dispatch_shared"):
                terms[each] = through_fp8(terms[each])
        output = layer(dispatcher, call, ids, weights, tokens, "fp8")
        assert_same_with_gradients(output, sum(terms), (weights, tokens))


@ON_BOTH
def test_own_codes_reach_their_experts_as_the_dispatcher_grows(exchange):
    dispatcher, rank = make_dispatcher(exchange), dist.get_rank()
    ids = torch.full((70 if rank == 1 else 2, TOP_K), -1)
    ids[:, 0] = 2 * ((rank + 1) % 4)
    numbers = torch.arange(len(ids))[:, None] + 100 * rank
    own = hmoe.CodedRows(numbers.short().expand(-1, 3), numbers.half(), numbers.float())
    _, rows = dispatcher.dispatch(ids, torch.ones(ids.shape), own)
    expected = torch.arange(70 if rank == 2 else 2)[:, None] + 100 * ((rank - 1) % 4)
    assert_close(
        (rows.codes, rows.scales, rows.row_scales),
        (expected.short().expand(-1, 3), expected.half(), expected.float()),
    )


@ON_BOTH
def test_bad_input_raises_on_all_and_leaves_the_dispatcher_usable(exchange):
    dispatcher, odd = make_dispatcher(exchange), dist.get_rank() == 2
    ids, weights, tokens = batch_for("dispatch")
    codes, scales = torch.zeros(len(ids), HIDDEN, dtype=torch.int8), torch.ones(len(ids), 1)
    fp4, int8 = hmoe.quantize(tokens, "nvfp4"), hmoe.CodedRows(codes, None, scales, "int8")
    for call in ("dispatch", "dispatch_tokens"):
        for good, bad, text in (
            (fp4, hmoe.quantize(tokens.double(), "nvfp4"), "tokens are torch.float64"),
            (fp4, hmoe.quantize(tokens, "nvfp4", -1), "largest_magnitude is -1"),
            (int8, hmoe.CodedRows(codes.short(), None, scales, "int8"), "codes are torch.int16"),
            (int8, hmoe.CodedRows(codes, None, None, "int8"), "row_scales has the shape"),
            (hmoe.CodedRows(codes, scales), hmoe.CodedRows(codes[None], scales), "codes has the shape"),
        ):
            with pytest.raises(ValueError, match=f"on rank 2.*{text}"):
                layer(dispatcher, call, ids, weights, bad if odd else good)
        with pytest.raises(ValueError, match="on rank 2.*is 77"):
            layer(dispatcher, call, ids.clamp(min=77) if odd else ids, weights, fp4)
        with pytest.raises(ValueError, match="format is 'fp6'"):
            layer(dispatcher, call, ids, weights, hmoe.quantize(tokens, "fp6"))
        output = layer(dispatcher, call, ids, weights, hmoe.quantize(tokens, "fp8"))
        assert_close(output, definition(ids, weights, through_fp8(tokens)))


def test_ranks_that_name_different_formats_all_raise():
    ids, weights, tokens = batch_for("planned")
    sent = hmoe.quantize(tokens, "mxfp8" if dist.get_rank() == 2 else "fp8-pow2")
    with pytest.raises((ValueError, RuntimeError), match="disagree"):
        layer(make_dispatcher(ONE_NODE), "planned", ids, weights, sent)


class Scaling(nn.Module):
    """Adds 1 first, since rows that were only scaled would lose nothing by being rounded again."""

    def forward(self, rows, plan):
        factors = torch.arange(2) + 2 * dist.get_rank() + 1
        return (rows + 1) * factors.repeat_interleave(plan.counts)[:, None]


@pytest.mark.parametrize("path", ["planned", "direct"])
def test_a_layer_quantises_both_ways_under_checkpointing(path):
    torch.manual_seed(0)
    router = nn.Linear(HIDDEN, EXPERTS)
    dispatcher = hmoe.Dispatcher(experts=EXPERTS, top_k=1, hidden=HIDDEN, exchange=TWO_NODES, path=path)
    gate = hmoe.Gate(score="softmax", renormalize=False)
    moe = hmoe.MoE(dispatcher, gate, router, Scaling(), dispatch_format="fp8", combine_format="fp8")
    _, _, tokens = batch_for("planned")
    weights, ids = router(tokens).softmax(1).topk(1)
    sums = definition(ids, weights, through_fp8(tokens) + 1)
    expected = torch.where(ids // 4 == dist.get_rank() // 2, sums, through_fp8(sums))
    output = checkpoint(moe, tokens, use_reentrant=False)
    assert_same_with_gradients(output, expected, (tokens, router.weight))
