"""Turns the operands of an operation on a `SplitTensor` into this rank's parts of them, and results back."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .arguments import tensors_in
from .shard import ExpertShard, own_rows, take_rows
from .split_tensor import SplitTensor


def first_split(*given: Any) -> SplitTensor | None:
    return next((each for each in tensors_in(given) if isinstance(each, SplitTensor)), None)


def own_part(split: SplitTensor, operand: Tensor, what: object) -> Tensor:
    """Of an operand whose first dimension is that of `split`, or which broadcasts over it."""
    if isinstance(operand, SplitTensor):
        if not operand.expert_layout.matches(split.expert_layout):
            split.refuse(f"{what} with a tensor of another placement")
        if operand.dim() != split.dim() or len(operand) != len(split):
            split.refuse(what)
        return operand.local_rows
    if isinstance(operand, ExpertShard):
        return take_rows("an operand", operand, split.expert_layout)
    if isinstance(operand, DTensor):
        operand = operand.full_tensor()
    if operand.dim() < split.dim() or (operand.dim() == split.dim() and len(operand) == 1 != len(split)):
        return operand
    if operand.dim() > split.dim() or len(operand) != len(split):
        split.refuse(f"{what} with a tensor of shape {list(operand.shape)}")
    return own_rows(operand, split.expert_layout)


def holding(split: SplitTensor, rows: Tensor, whole_rows: int | None = None) -> SplitTensor:
    # In inference mode PyTorch expects the view of an ordinary tensor to be one too.
    with torch.inference_mode(rows.is_inference()), torch.no_grad():
        return SplitTensor(rows, split.expert_layout, len(split) if whole_rows is None else whole_rows)
