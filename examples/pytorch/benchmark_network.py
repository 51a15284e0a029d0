"""Times a decoding step between nodes, over Gloo and over UCX, beside Gloo's own all_gather and all_reduce.

A step is a dispatch and a combine in bfloat16, with experts that do nothing. Start it on several nodes with
torchrun or Open MPI, or on two pretend ones:

bench/vcluster --nodes 2 --ranks-per-node 1 -- env MASTER_ADDR=node0 MASTER_PORT=29500 \\
    GLOO_SOCKET_IFNAME=data0 OMP_NUM_THREADS=1 python examples/pytorch/benchmark_network.py
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import hmoe_torch as hmoe
from benchmark import MODELS, require_agreement, slowest
from usual_layer import Model

Step = Callable[[], Tensor]

STEPS = 20  # in each sample, so that the ranks' different starts count for little


def gloos_own(tokens: Tensor) -> Step:
    """Only the messages of the usual way: every rank gets all tokens, and the ranks' results are summed."""
    everyone = tokens.new_empty(dist.get_world_size(), *tokens.shape)
    parts = list(everyone)

    def step() -> Tensor:
        dist.all_gather(parts, tokens)
        dist.all_reduce(everyone)
        return everyone

    return step


def ours(dispatcher: hmoe.Dispatcher, model: Model, tokens: Tensor) -> Step:
    """The steps take turns among several routings, since a token need not leave its rank."""
    routings = [
        hmoe.route(torch.randn(len(tokens), model.experts), model.top_k, model.gate) for _ in range(STEPS)
    ]
    turns = itertools.cycle(routings)

    def step() -> Tensor:
        return hmoe.combine(*dispatcher.dispatch(*next(turns), tokens))

    for _, weights in routings:
        require_agreement([step()], [tokens * weights.sum(1, keepdim=True)])
    return step


def seconds(step: Step) -> float:
    """The slowest rank's time for one step."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return slowest((time.perf_counter() - start) / STEPS)


def compare(model: Model, count: int, flags: argparse.Namespace) -> list[str]:
    """A row's cells: median microseconds, and after each of hmoe's its ratio to Gloo's own."""
    tokens = torch.randn(count, model.hidden, dtype=torch.bfloat16)
    sizes: dict[str, Any] = {"experts": model.experts, "top_k": model.top_k, "hidden": model.hidden}
    over_gloo, over_ucx = (
        hmoe.Dispatcher(**sizes, dtype=tokens.dtype, exchange=hmoe.Exchange(nodes=flags.nodes, ucx=ucx))
        for ucx in (False, True)
    )
    if len(set(over_gloo.nodes)) == 1:
        raise SystemExit("The ranks are on one node. Start them on several, or give --nodes.")
    steps = [gloos_own(tokens), ours(over_gloo, model, tokens)]
    steps += [] if over_ucx.why_no_ucx else [ours(over_ucx, model, tokens)]
    rounds = [[seconds(step) for step in steps] for _ in range(flags.rounds)]
    own, *others = map(statistics.median, zip(*rounds, strict=True))
    cells = [f"{own * 1e6:.0f}", *(f"{each * 1e6:.0f} | {each / own:.2f}" for each in others)]
    return cells + ([f"{over_ucx.why_no_ucx} | "] if over_ucx.why_no_ucx else [])


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1], help="per rank")
    parser.add_argument("--nodes", nargs="+", type=int, default=[], help="a label for each rank's node")
    parser.add_argument("--rounds", type=int, default=60, help="samples of each variant, taken in turn")
    flags = parser.parse_args()
    if min(flags.rounds, *flags.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")
    return flags


@torch.no_grad()
def main() -> None:
    flags = read_flags()
    for name, open_mpis in (("RANK", "OMPI_COMM_WORLD_RANK"), ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")):
        if open_mpis in os.environ:
            os.environ.setdefault(name, os.environ[open_mpis])
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    def report(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    report(f"PyTorch {torch.__version__}; {dist.get_world_size()} ranks\n")
    report("| model | tokens | Gloo's own, us | hmoe over Gloo, us | ratio | hmoe over UCX, us | ratio |")
    report("|---|---|---|---|---|---|---|")
    for name, count in itertools.product(flags.models, flags.tokens):
        report(f"| {name} | {count} | {' | '.join(compare(MODELS[name], count, flags))} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
