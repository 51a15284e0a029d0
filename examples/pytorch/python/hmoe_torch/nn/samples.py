"""A few values of each tensor, by which the checks tell whether two are the same."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .split_tensor import SplitTensor

VALUES = 32  # of each tensor or expert: enough to average rounding out, at a cost of microseconds
VARIED = 8  # different values, which even a format of 4 bits gives
# Distances, as a share of the norm.
CLOSE = 1e-2  # above a cast to bfloat16
JUMP = 0.25  # far above an optimizer's step, and far below the distance between two random tensors

Sample = tuple[float, ...]
ExpertSamples = dict[str, list[Sample]]  # by name, and then by slot if the experts can be told apart


def can_sample(tensor: Tensor) -> bool:
    """A subclass, such as a `DTensor`, has rules of its own for what each rank holds."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_floating_point() and not tensor.is_meta and tensor.numel() > 0


def _columns(rows: Tensor) -> Tensor:
    # An odd step does not stay in one column of a matrix whose width is a power of two.
    return rows[:, :: max(rows.shape[1] // VALUES - 1, 0) | 1][:, :VALUES]


def samples_of(matrices: Sequence[Tensor]) -> list[list[Sample]]:
    """Of each row. It waits for a GPU."""
    return [[tuple(row) for row in _columns(rows.detach()).tolist()] for rows in matrices]


def sample_experts(parameters: dict[str, Tensor], slots: int, stacked: bool) -> ExpertSamples:
    rows = {name: p.local_rows if isinstance(p, SplitTensor) else p for name, p in parameters.items()}
    rows = {name: each for name, each in rows.items() if can_sample(each)}
    by_slot = {name for name in rows if stacked or isinstance(parameters[name], SplitTensor)}
    taken = samples_of(
        [each.detach().reshape(len(each) if name in by_slot else 1, -1) for name, each in rows.items()]
    )
    # Separate modules are numbered by their slot.
    numbered = defaultdict(list)
    for name in rows:
        numbered[name if name in by_slot else re.sub(r"\b\d+\b", "*", name, count=1)].append(name)
    samples, found = dict(zip(rows, taken, strict=True)), {}
    for pattern, names in numbered.items():
        if len(names) == slots > 1:
            found[pattern] = [samples[name][0] for name in names]
        else:
            found |= {name: samples[name] for name in names}
    return found


def distance(first: Sequence[Sample], second: Sequence[Sample]) -> float:
    """0 if either holds a NaN, which has other ways of showing."""
    a, b = ([value for sample in each for value in sample] for each in (first, second))
    if len(a) != len(b):
        return math.inf
    share = math.dist(a, b) / (max(math.hypot(*a), math.hypot(*b)) or 1)
    return 0 if math.isnan(share) else share


def are_distinct(slots: Sequence[Sample]) -> bool:
    return any(distance([slots[0]], [each]) > CLOSE for each in slots[1:])


def is_telling(slots: Sequence[Sample]) -> bool:
    """Whether it is too varied to repeat by chance, unlike a scalar, or a bias after Adam's first step."""
    return any(len(set(sample)) >= VARIED for sample in slots)
