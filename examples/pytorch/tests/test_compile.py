"""A model with `MoE` layers compiles to one graph, which gives the whole model's result for any routing."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near, check_same_weights
from model_pairs import HIDDEN, PAIRS, built, logits_of, with_separate_modules
from small_models import loss_of, text_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_steps import RANKS, backward_on_all_texts, backward_on_own_text, check_logits

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

# Each rank compiles each graph, so the usual run has few of them, and none for Inductor.
THOROUGH = "HMOE_ALL_GRAPHS" in os.environ
BACKEND = "inductor" if THOROUGH else "aot_eager"
slow = pytest.mark.skipif(not THOROUGH, reason="the stage pytorch-tools runs it")


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


class GatheringExperts(nn.Module):
    """As a user would write them for any routing: each row takes its own expert's matrices."""

    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)

    def forward(self, rows, plan):
        gate, up = (self.gate_up[plan.row_slots] * rows[:, None]).sum(2).chunk(2, 1)
        return hmoe.grouped_linear(functional.silu(gate) * up, self.down, plan)


class Checkpointed(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, states):
        return checkpoint(self.layer, states, use_reentrant=False, **self.options)


def check_steps(whole, split, compiled):
    """Each step has other tokens. In the last, all choose the same two experts, so most ranks get no row."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9) for model in (whole, split)]
    for turn in range(3):
        texts = [
            text_of(RANKS * turn + rank, 6) if turn < 2 else torch.full((1, 6), 7) for rank in range(RANKS)
        ]
        expected = [logits_of(whole, text) for text in texts]
        (sum(map(loss_of, expected)) / RANKS).backward()
        logits = logits_of(compiled, texts[dist.get_rank()])
        assert_near(logits, expected[dist.get_rank()])
        loss_of(logits).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check_same_weights(whole, split)


MODELS = PAIRS | {"own": built(hmoe.MoE, GatheringExperts, experts=10)}


@pytest.mark.parametrize(
    ("pair", "backend", "options"),
    [
        ("moe", "aot_eager", {}),
        pytest.param("moe", "inductor", {}, marks=pytest.mark.slow),
        pytest.param("own", BACKEND, {"path": "planned"}, marks=slow),
        pytest.param("swapped", BACKEND, {}, marks=slow),
    ],
)
def test_one_graph_serves_every_routing(pair, backend, options):
    whole, split = MODELS[pair](**options)
    counter = CompileCounterWithBackend(backend)
    split.compile(fullgraph=True, backend=counter)
    with torch._dynamo.config.patch(optimize_ddp=False):
        check_steps(whole, split, DistributedDataParallel(split))
    assert counter.frame_count == 1


@pytest.mark.parametrize("make", [PAIRS["moe"], pytest.param(with_separate_modules, marks=slow)])
def test_a_compiled_optimizer(make):
    whole, split = make()
    wrapped = DistributedDataParallel(split)
    optimizers = [
        torch.optim.SGD(model.layers[0].parameters(), lr=1, momentum=0.9) for model in (whole, split)
    ]
    for turn in range(2):
        backward_on_all_texts(whole, turn)
        backward_on_own_text(wrapped, turn)
        optimizers[0].step()
        torch.compile(optimizers[1].step, backend=BACKEND)()
        whole.zero_grad(), split.zero_grad()
    check_logits(split, whole)


@slow
def test_a_compiled_wrapper():
    whole, split = PAIRS["moe"]()
    compiled = torch.compile(DistributedDataParallel(split), backend=BACKEND)
    check_steps(whole, split, compiled)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot order calls in a compiled checkpoint")
@pytest.mark.parametrize(
    "kept",
    [pytest.param(None, marks=slow), [torch.ops.hmoe.dispatch.default, torch.ops.hmoe.combine.default]],
)
def test_checkpointed_layers_share_one_graph_under_fully_shard(kept, calls_made):
    whole, split = PAIRS["moe"]()
    options = {} if kept is None else {"context_fn": partial(create_selective_checkpoint_contexts, kept)}
    counter, wrapped = CompileCounterWithBackend(BACKEND), copy.copy(split)
    wrapped._modules = split._modules | {
        "layers": nn.ModuleList(Checkpointed(m, **options) for m in split.layers)
    }
    for layer in wrapped.layers:
        layer.compile(fullgraph=True, backend=counter)
        fully_shard(layer)
    check_steps(whole, split, fully_shard(wrapped))
    assert len(calls_made) == 3 * len(split.layers)  # so no exchange was repeated
    assert counter.frame_count == 1


def test_calls_whose_results_a_rank_does_not_use_are_kept_in_order(calls_made):
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=HIDDEN)
    rank = dist.get_rank()

    def exchange(ids, tokens):
        first = dispatcher.dispatch(ids, torch.ones(ids.shape), tokens, tag=1)
        second = dispatcher.plan(ids, torch.ones(ids.shape), tag=2)
        outputs = (
            hmoe.combine(first.plan, first.rows),
            hmoe.combine(second, hmoe.dispatch(second, tokens) * 2),
        )
        return outputs[rank % 2]

    tokens = torch.randn(4, HIDDEN)
    output = torch.compile(exchange, fullgraph=True, backend=BACKEND)(torch.arange(4)[:, None], tokens)
    assert torch.equal(output, tokens * (1 + rank % 2))
    assert calls_made == ["direct", "planned"]
