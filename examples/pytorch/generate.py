"""Generates text with a trained model whose experts are split over the ranks, and checks the result.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 examples/pytorch/generate.py

It runs the plain model first, in one process: with all the ranks' threads, and with one rank's.
Then hmoe and transformers' own two ways to reach the experts take turns on one split model. They are fed the
plain model's tokens, so that all do the same work, and their logits compare.
"""

import argparse
import gc
import statistics
import sys
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

import hmoe_torch  # noqa: F401 (it registers "hmoe")

# Of the plain logits' norm. Sums in another order differ by less.
TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-5}
WAYS = ("hmoe", "all_reduce", "all_to_all")
GIB = 2**30

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--prompt", default="Explain in two sentences what a mixture of experts is.")
parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
parser.add_argument("--rounds", type=int, default=5, help="timed, after one that warms up")
arguments = parser.parse_args()
if arguments.tokens < 1 or arguments.rounds < 1:
    parser.error("--tokens and --rounds must be at least 1")


class InTurn(EPImplementation):
    """Lets one model change its way. A program that wants only hmoe gives `ep_implementation="hmoe"`."""

    way = "hmoe"

    def __init__(self, *layer: Any) -> None:
        super().__init__(*layer)
        self._ways = {name: EPImplementationInterface()[name](*layer) for name in WAYS}

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._ways[InTurn.way](*inputs)


def load(config: DistributedConfig | None) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=getattr(torch, arguments.dtype), distributed_config=config
    )


def generate(model: nn.Module, forced: list[int] | None = None) -> tuple[Tensor, float]:
    """Returns each step's logits, and the tokens a second after the prompt."""
    ends: list[float] = []
    with model.register_forward_hook(lambda *_: ends.append(time.perf_counter())):
        output = model.generate(
            **prompt,
            max_new_tokens=arguments.tokens,
            do_sample=False,
            prefix_allowed_tokens_fn=None if forced is None else lambda *_: [forced[len(ends) - 1]],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return torch.cat(output.logits), (len(ends) - 1) / max(ends[-1] - ends[0], sys.float_info.min)


def expert_bytes(model: nn.Module) -> int:
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    return sum((p.to_local() if hasattr(p, "to_local") else p).nbytes for p in experts)


def figures(model: nn.Module, rates: list[float]) -> str:
    memory = psutil.Process().memory_info().rss
    return f"{statistics.median(rates[1:]):.2f} | {expert_bytes(model) / GIB:.2f} | {memory / GIB:.2f}"


dist.init_process_group("gloo")
ranks, reports = dist.get_world_size(), dist.get_rank() == 0
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
chat = [{"role": "user", "content": arguments.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

plain: list[Any] = [None, None]
if reports:
    model = load(None)
    threads = torch.get_num_threads()
    print("| experts | tokens/s | experts' GiB | rank's GiB | same next token | error by norm |")
    print("|---" * 6 + "|")
    # The logits to match come last, from as many threads as a rank has.
    for name, count in ("with all ranks' threads", ranks * threads), ("on one rank", threads):
        torch.set_num_threads(count)
        runs = [generate(model) for _ in range(1 + arguments.rounds)]
        print(f"| plain, {name} | {figures(model, [rate for _, rate in runs])} | | |", flush=True)
    plain = [runs[0][0], expert_bytes(model)]
    del model
    gc.collect()
dist.broadcast_object_list(plain)
expected, all_experts = plain
tokens = expected.argmax(1)

EPImplementationInterface.register("in_turn", InTurn)
model = load(DistributedConfig(tp_size=ranks, ep_size=ranks, tp_plan={}, ep_implementation="in_turn"))
text = tokenizer.decode(generate(model)[0].argmax(1), clean_up_tokenization_spaces=False)
logits: dict[str, Tensor] = {}
rates: dict[str, list[float]] = {way: [] for way in WAYS}
for _ in range(1 + arguments.rounds):
    for way in WAYS:
        InTurn.way = way
        logits[way], rate = generate(model, tokens.tolist())
        rates[way].append(rate)

errors = {way: ((logits[way] - expected).norm() / expected.norm()).item() for way in WAYS}
if reports:
    for way in WAYS:
        same = f"{(logits[way].argmax(1) == tokens).sum()} of {len(tokens)}"
        print(f"| {way} | {figures(model, rates[way])} | {same} | {errors[way]:.1e} |")
    if len(tokens) > 1:
        ours, theirs = (statistics.median(rates[way][1:]) for way in ("hmoe", "all_reduce"))
        print(f"\nhmoe runs at {ours / theirs:.2f} x the speed of all_reduce.")
    print(f"\nWith hmoe: {text}")
right = errors["hmoe"] <= TOLERANCES[arguments.dtype] and expert_bytes(model) * ranks == all_experts
dist.destroy_process_group()
sys.exit(0 if right else "hmoe's logits, or its share of the experts, differ from what they should be.")
