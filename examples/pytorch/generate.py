"""Generates text with a trained model whose experts are split over the ranks, and checks the result.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 examples/pytorch/generate.py

It runs the plain model, hmoe, and transformers' own two ways to reach the experts, one after the other.
"""

import argparse
import gc
import statistics
import sys
import time

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
from transformers.distributed import DistributedConfig

import hmoe_torch  # noqa: F401 (it registers "hmoe")

LOGITS_TOLERANCE = 1e-4  # in float32, sums in another order differ by less
ROUNDS = 3  # timed, after one that warms up
GIB = 2**30

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--prompt", default="Explain in two sentences what a mixture of experts is.")
parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
arguments = parser.parse_args()

dist.init_process_group("gloo")
ranks = dist.get_world_size()
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
chat = [{"role": "user", "content": arguments.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def generate(config: DistributedConfig | None) -> tuple[torch.Tensor, int, str]:
    """Returns each step's logits, the expert weights on this rank, and the speed and memory as text."""
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, distributed_config=config
    )
    ends: list[float] = []
    model.register_forward_hook(lambda *_: ends.append(time.perf_counter()))
    rates = []
    for _ in range(1 + ROUNDS):
        ends.clear()
        output = model.generate(
            **prompt,
            max_new_tokens=arguments.tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rates.append((len(ends) - 1) / max(ends[-1] - ends[0], sys.float_info.min))  # after the prompt
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    held = sum((p.to_local() if config else p).nbytes for p in experts)
    memory = psutil.Process().memory_info().rss
    figures = f"{statistics.median(rates[1:]):.2f} | {held / GIB:.2f} | {memory / GIB:.2f}"
    return torch.cat(output.logits), held, figures


right = True
if dist.get_rank() == 0:
    expected, all_experts, figures = generate(None)
    print(
        "| experts | tokens/s | experts' GiB | rank's GiB | same tokens | largest error |",
        "|---" * 6 + "|",
        sep="\n",
    )
    print(f"| plain, on one rank | {figures} | | |", flush=True)
for name in ("hmoe", "all_to_all", "all_reduce"):
    gc.collect()
    dist.barrier()
    logits, held, figures = generate(
        DistributedConfig(tp_size=ranks, ep_size=ranks, tp_plan={}, ep_implementation=name)
    )
    if dist.get_rank() == 0:
        same = torch.equal(logits.argmax(1), expected.argmax(1))
        error = (logits - expected).abs().max().item() if same else float("nan")
        print(f"| {name} | {figures} | {'yes' if same else 'NO'} | {error:.1e} |", flush=True)
        if name == "hmoe":
            text = tokenizer.decode(logits.argmax(1), clean_up_tokenization_spaces=False)
            right = error <= LOGITS_TOLERANCE and held * ranks == all_experts
if dist.get_rank() == 0:
    print(f"\nWith hmoe: {text}")
dist.destroy_process_group()
sys.exit(0 if right else "hmoe's logits, or its share of the experts, differ from what they should be.")
