"""Measures the share of a decoding step that goes on the checks of a swapped model's weights.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 examples/pytorch/check_cost.py

The checks are timed where they run, since the difference between two runs would be lost in their noise.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, logging

import hmoe_torch
from hmoe_torch.nn.checks import CheckedChannel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--steps", type=int, default=128)
arguments = parser.parse_args()
if arguments.steps < 2:
    parser.error("--steps must be at least 2")

in_checks: list[float] = []  # seconds, by step


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*given: Any) -> Any:
        start = time.perf_counter()
        result = method(*given)
        in_checks[-1] += time.perf_counter() - start
        return result

    return run


for name in ("mix_into", "agreed"):
    setattr(CheckedChannel, name, timed(getattr(CheckedChannel, name)))

dist.init_process_group("gloo")
logging.disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
hmoe_torch.swap_moe_blocks(model)
token, cache, steps = torch.tensor([[100 + dist.get_rank()]]), None, []
with torch.no_grad():
    for _ in range(arguments.steps):
        in_checks.append(0)
        began = time.perf_counter()
        output = model(token, past_key_values=cache)
        steps.append(time.perf_counter() - began)
        token, cache = output.logits.argmax(-1), output.past_key_values

if dist.get_rank() == 0:
    step = statistics.median(steps[1:])
    print(
        f"A step takes {step * 1e3:.1f} ms.\n\n| steps | checks, ms a step | share of a step |\n|---|---|---|"
    )
    for label, seconds in {
        "the first, which compares the ranks' samples": in_checks[0],
        "steps 2 to 16, when checks are most frequent": statistics.mean(in_checks[1:16]),
        "all but the first": statistics.mean(in_checks[1:]),
    }.items():
        print(f"| {label} | {seconds * 1e3:.2f} | {seconds / step:.2%} |")
dist.destroy_process_group()
