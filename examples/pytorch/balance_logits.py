"""Measures the balancer on recorded router logits: .npy files of `[tokens, experts]`.

It prints the busiest rank's load over the mean, if each expert's replicas share its rows equally.
"""

import argparse
from pathlib import Path

import numpy
import torch
from torch import Tensor

import hmoe_torch as hmoe

BYTES_PER_MEBIBYTE = 2**20


def busiest(loads: Tensor, table: hmoe.Placement) -> str:
    by_rank = hmoe.rank_loads(loads, table)
    return f"{max(by_rank) * len(by_rank) / sum(by_rank):.3f}"


def measure(file: Path, given: argparse.Namespace) -> list[str]:
    logits = torch.from_numpy(numpy.load(file)).flatten(0, -2)
    experts = logits.shape[1]
    ids, _ = hmoe.route(logits, given.top_k, hmoe.MIXTRAL)
    first, second = (torch.bincount(half.flatten(), minlength=experts) for half in ids.tensor_split(2))
    nodes = [node for node, size in enumerate(given.layout) for _ in range(size)]
    options = hmoe.Balance(slots=experts + given.replicas)
    even = hmoe.Placement.even(experts, len(nodes))
    whole, old, fresh = (
        hmoe.balanced_placement(each, nodes, options) for each in (first + second, first, second)
    )
    near = hmoe.rebalanced_placement(second, nodes, old, options)

    def after_move(table: hmoe.Placement) -> str:
        moved = hmoe.experts_to_move(old, table) * given.expert_bytes / BYTES_PER_MEBIBYTE
        return f"{busiest(second, table)}, {moved:g} MiB"

    on_all = [busiest(first + second, table) for table in (even, whole)]
    return [
        file.stem,
        *on_all,
        busiest(second, even),
        busiest(second, old),
        after_move(near),
        after_move(fresh),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--replicas", type=int, default=16, help="slots beyond one per expert")
    parser.add_argument("--layout", type=int, nargs="+", default=[4, 4], help="the nodes' ranks")
    parser.add_argument("--expert-bytes", type=int, required=True)
    arguments = parser.parse_args()
    print("file | all: even | balanced | second half: even | first half's table | rebalanced | from scratch")
    for path in arguments.files:
        print(" | ".join(measure(path, arguments)))
