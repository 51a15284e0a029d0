"""The benchmark runs, and so its variants agree: it checks that before it times them."""

import importlib.util
import re
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmark.py"


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_every_shape_gets_a_row(torchrun, ranks):
    models = ["switch", "mixtral", "qwen3_moe", "deepseek_v3"]
    job = torchrun(ranks, str(SCRIPT), "--models", *models, "--tokens", "8", "--rounds", "1", "--backward")
    assert job.returncode == 0, job.stdout
    assert all(f"| {model} | 8 | eager |" in job.stdout for model in models), job.stdout


@pytest.mark.slow
def test_the_network_benchmark_times_every_variant(torchrun):
    script = SCRIPT.with_name("benchmark_network.py")
    job = torchrun(2, str(script), "--models", "mixtral", "--nodes", "0", "1", "--rounds", "1")
    assert job.returncode == 0, job.stdout
    cells = 5 if importlib.util.find_spec("hmoe_torch._ucx") else 3
    assert re.search(rf"\| mixtral \| 1 \|( [\d.]+ \|){{{cells}}}", job.stdout), job.stdout
