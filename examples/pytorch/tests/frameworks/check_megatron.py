"""Megatron-Core's MoE layer with hmoe, against the same layer with its own all-to-all."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near, gradients_of

from hmoe_torch.integrations.megatron import register

HIDDEN, EXPERTS = 32, 8
HMOE = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hmoe"}


def uneven_all_gather(parts, mine, group):
    parts[group.rank()].copy_(mine)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def uneven_reduce_scatter(mine, parts, group):
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    mine.copy_(total.split([len(part) for part in parts])[group.rank()])


@functools.cache
def use_the_cpu():
    """Megatron takes a GPU for granted."""
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream, torch.cuda.current_stream = mock.Mock(), mock.Mock()
    torch.cuda.stream = contextlib.nullcontext
    moe_utils.te_general_gemm = None
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )
    # Megatron compiles small functions, one of which calls the manager. Tracing them is enough.
    torch.compiler.set_stance(force_backend="aot_eager")


def make_layer(ranks=(4, 1), **settings):
    """`ranks` are the expert-parallel ones, and the tensor-parallel ones of each expert."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    use_the_cpu()
    register()
    sizes = {"expert_model_parallel_size": ranks[0], "expert_tensor_parallel_size": ranks[1]}
    if getattr(make_layer, "ranks", None) != ranks:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        make_layer.ranks = ranks
    usual = {
        "num_layers": 1,
        "hidden_size": HIDDEN,
        "num_attention_heads": 4,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": 48,
        "moe_router_topk": 3,
        "moe_token_dispatcher_type": "alltoall",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
    }
    config = TransformerConfig(**usual | sizes | settings)
    layer = build_module(
        get_moe_module_spec(use_te=False, num_experts=EXPERTS), config=config, layer_number=1
    )
    torch.manual_seed(dist.get_rank())
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def step(layer, tokens, seed, offset=0.0):
    torch.manual_seed(100 * seed + dist.get_rank())
    x = (torch.randn(tokens, 2, HIDDEN) + offset).to(layer.config.params_dtype).requires_grad_()
    layer.zero_grad()
    y, _ = layer(x)
    y.backward(torch.randn_like(y))
    return {"output": y.detach(), "input": x.grad, **gradients_of(layer)}


def check_same_steps(theirs, ours, tolerance=2e-6, **more):
    for seed, tokens in enumerate([5 + 3 * dist.get_rank(), 50]):  # the second makes the dispatcher grow
        wanted, got = step(theirs, tokens, seed, **more), step(ours, tokens, seed, **more)
        for name in wanted:
            assert_near(got[name], wanted[name], name, tolerance)


CASES = {
    "plain": {},
    "capacity": {"moe_expert_capacity_factor": 0.6},
    "capacity_by_position": {"moe_expert_capacity_factor": 0.6, "moe_token_drop_policy": "position"},
    "shared_experts": {"moe_shared_expert_intermediate_size": 64},
    "capacity_and_shared": {"moe_expert_capacity_factor": 0.6, "moe_shared_expert_intermediate_size": 64},
    "sigmoid": {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": 2.5},
    "weights_on_input": {
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
        "moe_apply_probs_on_input": True,
    },
    "two_copies_of_the_experts": {"ranks": (2, 1)},
    "tensor_parallel_experts": {"ranks": (2, 2), "moe_expert_capacity_factor": 0.6},
}


@pytest.mark.four_ranks
@pytest.mark.parametrize("case", CASES)
def test_same_outputs_and_gradients(case, calls_made, monkeypatch):
    if case == "tensor_parallel_experts":  # Megatron's all-to-all then needs what Gloo lacks
        monkeypatch.setattr(dist, "all_gather", uneven_all_gather)
        monkeypatch.setattr(dist, "reduce_scatter", uneven_reduce_scatter)
    check_same_steps(make_layer(**CASES[case]), make_layer(**CASES[case], **HMOE))
    assert calls_made == ["direct"] * 2


@pytest.mark.four_ranks
@pytest.mark.parametrize("router_dtype", [None, "fp32"])
def test_bfloat16_is_exact_with_two_choices(router_dtype):
    """With more, Megatron rounds after each addition."""
    settings = CASES["capacity_and_shared"] | {"moe_router_topk": 2, "moe_router_dtype": router_dtype}
    settings |= {"params_dtype": torch.bfloat16, "bf16": True}
    check_same_steps(make_layer(**settings), make_layer(**settings, **HMOE), tolerance=0)


@pytest.mark.four_ranks
def test_ranks_without_rows_and_choices_without_weight():
    layers = make_layer(), make_layer(**HMOE)
    for layer in layers:
        layer.router.weight.data = -2.0 * torch.arange(EXPERTS)[:, None].expand(-1, HIDDEN).clone()
    check_same_steps(*layers, offset=3.0)


@pytest.mark.four_ranks
def test_recomputation(calls_made):
    again = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    no_gpu = dict.fromkeys(["_get_cuda_rng_state", "_set_cuda_rng_state"], mock.DEFAULT)
    with mock.patch.multiple("megatron.core.tensor_parallel.random", **no_gpu):
        check_same_steps(make_layer(), make_layer(**again, **HMOE))
    assert calls_made == ["direct"] * 4


@pytest.mark.four_ranks
def test_a_token_with_too_many_choices_raises_on_all_ranks():
    dispatcher = make_layer(**HMOE).token_dispatcher
    chosen = torch.arange(EXPERTS)[None] < (4 if dist.get_rank() == 1 else 3)
    x, probs = dispatcher.dispatch_preprocess(torch.ones(1, 1, HIDDEN), chosen, chosen.float())
    with pytest.raises(ValueError, match="hmoe"):
        dispatcher.token_dispatch(x, probs)


@pytest.mark.four_ranks
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("moe_pad_expert_input_to_capacity", True, "moe_pad_expert_input_to_capacity"),
        ("moe_router_padding_for_quantization", True, "moe_router_padding_for_quantization"),
        ("moe_router_dtype", "fp64", "fp64"),
        ("overlap_moe_expert_parallel_comm", True, "overlap_moe_expert_parallel_comm"),
        ("cuda_graph_impl", "local", "CUDA graphs"),
        ("moe_flex_dispatcher_backend", "deepep", "DeepEP is not installed"),  # so it is still Megatron's
    ],
)
def test_refused_settings(name, value, cause):
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

    layer = make_layer(**HMOE)
    assert hasattr(layer.config, name)
    setattr(layer.config, name, value)
    with pytest.raises((ValueError, ImportError), match=cause):
        type(layer.token_dispatcher)(2, layer.local_expert_indices, layer.config, get_default_pg_collection())


def test_another_version(monkeypatch):
    monkeypatch.setattr("megatron.core.__version__", "0.17.0")
    with pytest.raises(RuntimeError, match=r"needs Megatron-Core 0\.16, but 0\.17\.0"):
        register()
