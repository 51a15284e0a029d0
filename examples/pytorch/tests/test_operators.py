"""The calls are operators that PyTorch can check, trace and checkpoint. On one rank."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import hmoe_torch as hmoe
from hmoe_torch.nn.split_reductions import gather_parts
from hmoe_torch.nn.split_tensor import local_rows, split_like
from hmoe_torch.ops.plan import Made

TOKENS, EXPERTS, TOP_K, HIDDEN = 5, 4, 2, 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def make_dispatcher(**options):
    return hmoe.Dispatcher(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS, **options)


def make_layer(gate=hmoe.MIXTRAL, **options):
    experts = hmoe.SwiGLUExperts(torch.randn(EXPERTS, 8, HIDDEN) / 4, torch.randn(EXPERTS, HIDDEN, 4))
    return hmoe.MoE(make_dispatcher(), gate, torch.nn.Linear(HIDDEN, EXPERTS), experts, **options)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hmoe":
            kind = operator, *(each for each in args if isinstance(each, str))
            self.calls.setdefault(kind, args)
        return operator(*args, **kwargs or {})


def call_everything(dispatcher, weighing, layer, ranks):
    x, logits = (torch.randn(TOKENS, width, requires_grad=True) for width in (HIDDEN, EXPERTS))
    output, routing = layer(x, return_routing=True)
    plan = dispatcher.plan(*hmoe.route(logits, TOP_K, hmoe.MIXTRAL))
    total = output + hmoe.begin_combine(plan, hmoe.begin_dispatch(plan, x).wait(), x).wait()
    got = weighing.dispatch_tokens(routing.ids, routing.weights, hmoe.quantize(x, "fp8", decode=True))
    total = total + hmoe.combine_tokens(got.plan, got.rows * got.weights[:, :1]) + hmoe.all_to_all(ranks, x)
    (total.sum() + routing.loss + plan.row_slots.sum()).backward()

    coded = hmoe.dispatch(plan, hmoe.quantize(x, "nvfp4"))
    dispatcher.decode(coded), dispatcher.arrange_scales(coded, "tiled")
    hmoe.update_bias(torch.zeros(EXPERTS), routing.counts, 0.1)
    hmoe.move_experts(dispatcher, dispatcher.placement, torch.ones(EXPERTS, 2), dispatcher.placement)
    gather_parts(x.detach(), dispatcher.engine.layout.engine_key, 1), local_rows(x), split_like(x, x)
    torch.ops.hmoe.enter_experts(layer.experts.hmoe_held.handle, True)
    torch.ops.hmoe.finish_gradient(layer.experts.hmoe_held.handle, x.detach(), False)


def test_every_operator_passes_opcheck():
    layer = make_layer(capacity=hmoe.Capacity(experts=EXPERTS, renormalize_after_drop=True))
    callers = make_dispatcher(), make_dispatcher(weighting="expert"), layer, hmoe.Communicator()
    with Recorder() as recorder:
        call_everything(*callers)
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("hmoe::")}
    assert {operator.name() for operator, *_ in recorder.calls} == defined
    for (operator, *_), args in recorder.calls.items():
        differentiable = not operator.name().endswith("backward")
        leaves = tree_map_only(
            torch.Tensor, lambda t, d=differentiable: t.detach().requires_grad_(d and t.requires_grad), args
        )
        torch.library.opcheck(operator, leaves)


@pytest.mark.parametrize("row_format", ["fp8", "fp8-pow2", "mxfp8", "mxfp4", "nvfp4", "int8"])
def test_the_fake_kernels_know_each_formats_widths(row_format):
    dispatcher = hmoe.Dispatcher(experts=1, top_k=1, hidden=131)
    with Recorder() as recorder:
        sent = hmoe.quantize(torch.randn(3, 131), row_format)
        rows = dispatcher.dispatch(torch.zeros(3, 1).int(), torch.ones(3, 1), sent).rows
        dispatcher.arrange_scales(rows, "by_block")
    for (operator, *_), args in recorder.calls.items():
        torch.library.opcheck(operator, args, test_utils="test_faketensor")


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_traced_graph_follows_another_routing(mode):
    layer = make_layer().requires_grad_(False)

    def both_ways(tokens, mask):
        output = layer(tokens, mask=mask)
        return output, *torch.autograd.grad(output.square().sum(), tokens)

    first, second = (torch.randn(TOKENS, HIDDEN, requires_grad=True) for _ in range(2))
    graph = make_fx(both_ways, tracing_mode=mode, _allow_non_fake_inputs=True)(
        first, torch.ones(TOKENS).bool()
    )
    mask = (
        torch.ones(TOKENS).bool() if mode == "real" else torch.arange(TOKENS) < 3
    )  # real sizes are constants
    with torch.no_grad():
        got = graph(second, mask)
    assert_close(got, both_ways(second, mask))


def test_tracing_refuses_to_make_a_plans_counts_constants():
    dispatcher = make_dispatcher()
    with pytest.raises(RuntimeError, match="value out of a tracing tensor"):
        make_fx(lambda ids: dispatcher.plan(ids, ids.float()).host_counts)(torch.ones(TOKENS, TOP_K).int())


@pytest.mark.parametrize(("policy", "exchanges"), [("MUST_RECOMPUTE", 2), ("MUST_SAVE", 1)])
def test_selective_checkpointing_can_keep_the_exchange(policy, exchanges, calls_made):
    def choose(_context, operator, *_arguments, **_options):
        return CheckpointPolicy[policy if operator is torch.ops.hmoe.dispatch.default else "MUST_RECOMPUTE"]

    layer, tokens = make_layer(), torch.randn(TOKENS, HIDDEN, requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, choose)
    output = checkpoint(layer, tokens, use_reentrant=False, context_fn=contexts)
    inputs = [tokens, *layer.parameters()]
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert len(calls_made) == exchanges
    assert_close(gradients, torch.autograd.grad(layer(tokens).sum(), inputs))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_no_plan_outlives_an_output_whose_backward_pass_never_comes(backend, monkeypatch):
    plans, initialize = weakref.WeakSet(), Made.__init__
    monkeypatch.setattr(Made, "__init__", lambda new, *parts: plans.add(new) or initialize(new, *parts))
    layer = make_layer()
    if backend:
        layer.compile(fullgraph=True, backend=backend)
    gc.collect()
    outputs = [layer(torch.randn(TOKENS, HIDDEN)) for _ in range(5)]
    assert len(plans) == 5
    del outputs
    assert not plans


def test_offloading_saved_tensors_keeps_the_plan():
    layer, tokens = make_layer(), torch.randn(TOKENS, HIDDEN, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        output = layer(tokens)
    assert_close(*(torch.autograd.grad(y.sum(), tokens) for y in (output, layer(tokens))))


def test_every_part_of_a_layer_is_in_the_one_graph():
    capacity = hmoe.Capacity(experts=EXPERTS)
    noise = torch.nn.Linear(HIDDEN, EXPERTS)
    layer = make_layer(hmoe.gates.NoisyTopK(), noise_router=noise, capacity=capacity, dispatch_format="fp8")
    counts, tokens = torch.zeros(EXPERTS + 1, dtype=torch.int64), torch.randn(TOKENS, HIDDEN)

    def loss_of(tokens):
        output, routing = layer(tokens, return_routing=True)
        balance = hmoe.balance_loss(routing.logits, TOP_K, earlier_counts=counts, running_counts=counts)
        plan, rows = layer.dispatcher.begin_dispatch(routing.ids, routing.weights, output).wait()
        return hmoe.begin_combine(plan, rows).wait().square().sum() + routing.loss + routing.z_loss + balance

    results = []
    for run in (loss_of, torch.compile(loss_of, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        counts.zero_()
        loss = run(tokens)
        results.append((loss, counts.clone(), torch.autograd.grad(loss, list(layer.parameters()))))
    assert_close(*results)
