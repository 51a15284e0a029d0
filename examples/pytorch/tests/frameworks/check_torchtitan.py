"""torchtitan's trainer with hmoe, against the same run with its own dispatcher."""

import importlib
import json
import statistics
import sys
from pathlib import Path

import pytest
from torch.torch_version import TorchVersion

MODULE = "hmoe_torch.integrations.torchtitan"
HMOE = f"--override.imports {MODULE}.use_hmoe"
SPLIT = "--parallelism.expert_parallel_degree 2"
FLOAT32 = "--training.mixed_precision_param float32"
STEPS = 20


@pytest.fixture
def run(torchrun, tmp_path):
    def start(ranks, flags):
        script = str(Path(__file__).with_name("titan_on_cpus.py"))
        return torchrun(
            ranks, "--", script, "--module=titan_on_cpus", f"--dump_folder={tmp_path}", *flags.split()
        )

    return start


def steps_of(job):
    assert job.returncode == 0, job.stdout
    steps = [json.loads(line[5:]) for line in job.stdout.splitlines() if line.startswith("STEP ")]
    assert len(steps) == STEPS
    return {name: [step[name] for step in steps] for name in steps[0]}


# The ranks, the flags, and the dispatches of a step. Selective checkpointing is torchtitan's default.
CASES = {
    "small": (2, f"--config small {SPLIT} {FLOAT32}", 8),
    "bfloat16": (2, f"--config small {SPLIT}", 8),
    "compiled": (2, f"--config tiny {SPLIT} {FLOAT32} --compile.enable", 2),
    "sharded_experts": (4, f"--config tiny {SPLIT} {FLOAT32}", 2),
    "tensor_parallel": (2, f"--config tiny {SPLIT} {FLOAT32} --parallelism.tensor_parallel_degree 2", 2),
    "no_expert_parallelism": (2, f"--config tiny {FLOAT32}", 0),
}


@pytest.mark.parametrize("case", CASES)
def test_same_losses(run, case):
    ranks, flags, dispatches = CASES[case]
    ours = steps_of(run(ranks, f"{flags} {HMOE}"))
    theirs = steps_of(run(ranks, f"{flags} --parallelism.spmd_backend partial_dtensor"))
    losses, gradients = (
        [abs(a / b - 1) for a, b in zip(ours[name], theirs[name], strict=True)]
        for name in ("loss", "gradient")
    )
    print(f"The losses part by at most {max(losses):.1e}, and the gradients' norms by {max(gradients):.1e}.")
    for name, steps in {"hmoe": ours, "torchtitan": theirs}.items():
        print(f"The losses with {name}'s dispatcher:", *(f"{loss:.4f}" for loss in steps["loss"]))
        print(f"A step takes {statistics.median(steps['seconds']):.3f} s with {name}'s dispatcher.")
    assert ours["dispatches"][1:] == [dispatches] * (STEPS - 1) and not any(theirs["dispatches"])
    assert all(ours["checkpoints"])
    assert theirs["loss"][-1] < 0.9 * theirs["loss"][0]
    if case == "compiled":  # its experts stay in bfloat16
        assert losses[0] < 1e-4 and max(losses) < 1e-3 and max(gradients) < 1e-2
    elif FLOAT32 in flags:
        assert max(losses) < 1e-5 and max(gradients) < 1e-4
    else:  # torchtitan rounds each weighted row, and hmoe only the sums; training magnifies that
        assert losses[0] < 1e-4 and gradients[0] < 1e-2 and max(losses) < 1e-3


def test_type_checking_is_refused(run):
    job = run(2, f"--config tiny {SPLIT} --debug.spmd_typechecking {HMOE}")
    assert job.returncode != 0 and "does not support --debug.spmd_typechecking" in job.stdout, job.stdout


def overridden(target, **model):
    from torchtitan.config import OverrideConfig, apply_overrides
    from torchtitan.models.qwen3 import model_registry
    from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

    config = qwen3_moe_debug()
    config.model_spec = model_registry("debugmodel_moe", **model)
    apply_overrides(OverrideConfig(imports=[target]), config)
    return config


def test_another_dispatcher_is_refused():
    with pytest.raises(ValueError, match="a model built for DeepEPTokenDispatcher"):
        overridden(f"{MODULE}.use_hmoe", moe_comm_backend="deepep")


def test_options_reach_the_exchange_and_cuda_graphs_are_refused():
    config = overridden((f"{MODULE}.use_hmoe", {"timeout": 5, "nodes": [0, 1]}))
    exchange = config.model_spec.model.layers[0].moe.routed_experts.token_dispatcher.build().exchange
    assert (exchange.timeout, exchange.nodes) == (5, [0, 1])
    config.parallelism.expert_parallel_degree = 2
    with pytest.raises(ValueError, match="disable_cuda_graphs.*HmoeTokenDispatcher"):
        config._validate_cuda_graphs()


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("importlib.metadata.version", lambda _: "0.4.0", r"needs torchtitan 0\.3, but 0\.4\.0"),
        ("torch.__version__", TorchVersion("2.15.1"), r"needs PyTorch 2\.16 or newer, but 2\.15\.1"),
    ],
)
def test_another_version(monkeypatch, name, other, cause):
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    monkeypatch.setattr(name, other)
    with pytest.raises(RuntimeError, match=cause):
        importlib.import_module(MODULE)
