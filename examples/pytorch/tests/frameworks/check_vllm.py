"""The switch, the refusals, and single layers."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near

from hmoe_torch.integrations.vllm import register

EXPERTS, HIDDEN = 6, 64


def test_without_the_switch_vllm_is_unchanged_and_with_it_no_old_graph_is_loaded():
    script = """
import os, sys, vllm.envs, vllm.plugins
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
state = lambda: (vllm.envs.compile_factors(), dict(op_registry_oot), MoERunner.__init__)
before = state()
vllm.plugins.load_general_plugins()
assert "hmoe_torch.integrations.vllm" in sys.modules and state() == before
os.environ["HMOE_VLLM"] = "1"
sys.modules["hmoe_torch.integrations.vllm"].register()
assert all(new != old for new, old in zip(state(), before))
"""
    environment = {name: value for name, value in os.environ.items() if name != "HMOE_VLLM"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_bad_switch_or_version(monkeypatch):
    monkeypatch.setenv("HMOE_VLLM", "yes")
    with pytest.raises(ValueError, match="HMOE_VLLM is 'yes'"):
        register()
    monkeypatch.setenv("HMOE_VLLM", "1")
    monkeypatch.setattr("vllm.__version__", "0.320.1")
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.32, but 0\.320\.1"):
        register()


@pytest.fixture
def configured(monkeypatch):
    """Gives a context in which vLLM builds layers for one engine of all the job's ranks."""

    @contextlib.contextmanager
    def context(**parallel):
        from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
        from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

        monkeypatch.setenv("HMOE_VLLM", "1")
        monkeypatch.setenv("VLLM_DIST_IDENT", os.environ["MASTER_PORT"])
        register()
        ranks = dist.get_world_size()
        config = VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=ranks))
        with set_current_vllm_config(config):
            init_distributed_environment(ranks, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
            ensure_model_parallel_initialized(ranks, 1)
            vars(config.parallel_config).update({"enable_expert_parallel": True} | parallel)
            yield config

    return context


def make_layer(**changes):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    sizes = {"num_experts": EXPERTS, "top_k": 2, "hidden_size": HIDDEN, "intermediate_size": 128}
    return FusedMoEFactory(**sizes | changes, prefix="layers.0.experts")


@pytest.mark.four_ranks
@pytest.mark.parametrize(
    ("parallel", "layer", "cause"),
    [
        ({"enable_expert_parallel": False}, {}, "needs --enable-expert-parallel"),
        ({"all2all_backend": "deepep_high_throughput"}, {}, "--all2all-backend deepep_high_throughput"),
        ({"enable_eplb": True}, {}, "--enable-eplb"),
        ({"enable_elastic_ep": True}, {}, "--enable-elastic-ep"),
        ({"enable_dbo": True}, {}, "--enable-dbo"),
        ({}, {"num_experts": 3}, "fewer experts than ranks"),
        ({}, {"tp_size": 8, "num_experts": 8}, "ranks of its own choosing"),
    ],
)
def test_refused_settings(configured, parallel, layer, cause):
    with configured(**parallel), pytest.raises(ValueError, match=cause):
        make_layer(**layer)


@pytest.mark.four_ranks
def test_sleep_mode_is_refused(configured):
    with configured() as config:
        from hmoe_torch.integrations.vllm.method import check_layer

        layer = make_layer()
        vars(config)["model_config"] = SimpleNamespace(enable_sleep_mode=True)
        with pytest.raises(ValueError, match="--enable-sleep-mode"):
            check_layer(layer)


@pytest.mark.four_ranks
def test_refused_models(configured):
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    class OwnFormat(Fp8Config):
        """vLLM has kernels for the real formats on only some CPUs."""

        def get_quant_method(self, layer, _):
            return type("OwnMethod", (UnquantizedFusedMoEMethod,), {})(layer.moe_config)

    with configured(), pytest.raises(ValueError, match="through OwnRunner"):
        make_layer(runner_cls=type("OwnRunner", (MoERunner,), {}))
    with configured(), pytest.raises(ValueError, match="quantised experts, as with OwnMethod"):
        make_layer(quant_config=OwnFormat(), params_dtype=torch.bfloat16)


@pytest.mark.four_ranks
@pytest.mark.parametrize("mover", ["ByChoice", "ByToken"])
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("spread", ["all", "one_expert"])
def test_what_each_kernel_is_given(mover, on_input, spread):
    """Plain PyTorch stands for the kernels, so this is the only run of what a GPU's would be given."""
    from hmoe_torch.integrations.vllm import movers

    rank, ranks, top_k = dist.get_rank(), dist.get_world_size(), 1 if on_input else 3
    held = torch.arange(rank, EXPERTS, ranks)
    expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32)
    expert_map[held] = torch.arange(len(held), dtype=torch.int32)
    torch.manual_seed(rank)
    x = torch.randn(40 * rank, HIDDEN)
    weights, ids = torch.rand(len(x), EXPERTS).topk(top_k)
    ids[::4, -1] = -1  # as vLLM marks padding
    ids = ids.clamp(max=0) if spread == "one_expert" else ids

    def experts(rows, ids, weights):
        return ((rows[:, None] + ids[..., None]).sin() * (weights * (ids >= 0))[..., None]).sum(1)

    moe = SimpleNamespace(experts_per_token=top_k, hidden_dim=HIDDEN, in_dtype=x.dtype)
    moving, output = getattr(movers, mover)(moe, expert_map, dist.group.WORLD, 60), torch.empty_like(x)
    with torch.inference_mode():
        rows, _, _, got, factors = moving.prepare(x, weights, ids.int(), EXPERTS, expert_map, on_input, None)
        assert got.dtype == torch.int32 and (got >= 0).all()
        got = held[got] if mover == "ByChoice" else got.masked_fill(expert_map[got] < 0, -1)
        moving.finalize(output, experts(rows, got, factors))
    assert_near(output, experts(x * weights, ids, 1.0) if on_input else experts(x, ids, weights))
