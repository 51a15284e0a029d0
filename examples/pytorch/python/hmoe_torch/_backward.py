"""Steps that change nothing going forward, and keep the ranks' gradients in step going backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.tensor import DTensor


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, scale: Callable[[], float], afterwards: Callable[[], None] | None
    ) -> Tensor:
        ctx.scale, ctx.afterwards = scale, afterwards
        return rows.detach()  # unlike a view, it may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.afterwards is not None:
            Variable._execution_engine.queue_callback(ctx.afterwards)
        scale = ctx.scale()
        return gradient if scale == 1 else gradient * scale, None, None


def depending_on(output: Tensor, rows: Tensor, experts: nn.Module) -> Tensor:
    """Keeps a rank whose experts did not run in the backward pass's collective calls, with zero gradients."""
    inputs = [
        each.to_local() if isinstance(each, DTensor) else each for each in (rows, *experts.parameters())
    ]
    for tensor in inputs:
        if tensor.requires_grad:
            output = output + tensor.flatten()[:0].sum().to(output.dtype)
    return output


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


@contextlib.contextmanager
def summing_gradients(experts: nn.Module, names: Sequence[str], group: dist.ProcessGroup) -> Iterator[None]:
    """Makes the gradients of parameters that every rank has cover all ranks' rows, as an expert's does."""
    with contextlib.ExitStack() as restore:
        for name in names:
            path, _, key = name.rpartition(".")
            owned = experts.get_submodule(path)._parameters
            if key in owned and owned[key].requires_grad:
                restore.callback(owned.__setitem__, key, owned[key])
                owned[key] = _SumGradient.apply(owned[key], group)
        yield
