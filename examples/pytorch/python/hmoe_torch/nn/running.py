"""Runs a module of experts on its rows, and gives its parameters the gradients of the whole model."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..ops.engine import Engine
from ..ops.handles import target_of
from ..ops.library import operator
from ..ops.place import packed
from ..ops.placement import Layout
from ..ops.plan import Plan
from ..ops.replicas import transfer
from ..routing.recomputation import is_recomputing
from .held import HeldExperts, live_held
from .local_view import is_viewed, with_local_view
from .own_gradients import ExpertGradient, mark
from .schedule import expect_new_weights, is_due
from .shadows import run_with_shadows, with_shadows
from .split_tensor import SplitTensor


def run_experts(held: HeldExperts, forward: Callable[[Tensor], Tensor], rows: Tensor, plan: Plan) -> Tensor:
    training = torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        if held.engine is not plan.engine and plan.engine.size > 1:
            raise ValueError("hmoe: to compile experts outside an MoE, give them dispatcher=....")
        _enter_op(held.handle, training)
    else:
        held.bind(plan.engine)
        _enter(held, plan.home, training)
    if plan.engine.size == 1 and not any(isinstance(each, SplitTensor) for each in held.module.parameters()):
        return forward(rows)
    dtype = _compute_dtype(held)
    widen = None if plan.layout is plan.home else partial(with_shadows, plan)
    run = forward if widen is None else partial(run_with_shadows, plan, forward)
    with torch.autocast(rows.device.type, dtype) if dtype else contextlib.nullcontext():
        output, trained = with_local_view(
            held.module, partial(_intercept, held), lambda: run(rows), widen=widen
        )
    if training and not plan.is_traced and (rows.shape[0] == 0 or not output.requires_grad):
        weights = [plan.row_weights] if plan.engine.options.weighting == "expert" else []
        return depending_on(output, [rows, *weights, *trained])
    return output


def run_part(
    held: HeldExperts, path: str, part: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The `forward` of a submodule, which a checkpoint may call again long after the experts' own."""
    if held.has_shadows and is_recomputing() and not is_viewed(part):
        raise ValueError(
            f"hmoe: a checkpoint runs the experts' {path} again without their shadows. Checkpoint the layer, "
            "or the whole module of experts."
        )
    intercept = partial(_intercept, held, prefix=f"{path}.")
    return with_local_view(part, intercept, lambda: forward(*args, **kwargs), only_split=True)[0]


def depending_on(output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Keeps a rank whose experts did not run in the backward pass's collective calls, with zero gradients.

    The square saves a tensor, so that under a checkpoint this rank repeats the dispatch when the others do.
    """
    for tensor in inputs:
        if tensor.requires_grad:
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            output = output + local.flatten()[:0].square().sum().to(output.dtype)
    return output


def _compute_dtype(held: HeldExperts) -> torch.dtype | None:
    """A graph that asked one layer would serve that layer alone, so it does so only if the layers differ."""
    if torch.compiler.is_compiling() and len(dtypes := _dtypes_of_layers(held.engine)) == 1:
        return dtypes[0]
    return _dtype_of_layer(held)


def _dtypes_of_layers(engine: Engine | None) -> tuple[torch.dtype | None, ...]:
    return tuple({_dtype_of_layer(held) for held in live_held if held.engine is engine})


def _dtype_of_layer(held: HeldExperts) -> torch.dtype | None:
    return None if held.group is None else held.wrappers.compute_dtype()


# What `torch.compiler.assume_constant_result` sets. That function would import the compiler.
for _function in (_dtypes_of_layers, _dtype_of_layer):
    vars(_function)["_dynamo_marked_constant"] = True


def _enter(held: HeldExperts, layout: Layout, training: bool) -> None:
    held.require(layout)
    if (group := held.group) is None:
        return
    held.wrappers.note_call(group, training)
    held.training_calls += training
    if training and is_due(held.training_calls):  # the weights may be updated with no optimizer
        expect_new_weights()
    for name, parameter in held.module.named_parameters() if training else ():
        if type(parameter) is nn.Parameter and parameter.requires_grad and id(parameter) not in held.marked:
            held.marked[id(parameter)] = parameter
            parameter.register_post_accumulate_grad_hook(
                partial(_mark, None if name in held.common else group)
            )


@operator("enter_experts(Tensor held, bool training) -> ()", lambda *_: None)
def _enter_op(held: Tensor, training: bool) -> None:
    found = target_of(held)
    if found.engine is not None:
        _enter(found, found.engine.layout, training)


def _mark(group: dist.ProcessGroup | None, parameter: Tensor) -> None:
    if parameter.grad is not None and not isinstance(parameter.grad, ExpertGradient):
        parameter.grad = mark(parameter.grad, group)


def _intercept(held: HeldExperts, names: Sequence[str], values: Sequence[Tensor], prefix: str = "") -> Any:
    return _FinishGradients.apply(held.handle, tuple(prefix + name in held.common for name in names), *values)


class _FinishGradients(torch.autograd.Function):
    """One step for all the parameters, so that the ranks take them in one order whichever experts ran."""

    @staticmethod
    def forward(ctx: Any, held: Tensor, common: tuple[bool, ...], *values: Tensor) -> tuple[Tensor, ...]:
        ctx.held, ctx.common = held, common
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
            ctx.values = values
        return tuple(value.view_as(value) for value in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = list(zip(gradients, ctx.common, strict=True))
        if torch.compiler.is_compiling():
            return None, None, *(_finish_op(ctx.held, gradient, common) for gradient, common in pairs)
        held, finished = target_of(ctx.held), []
        for (gradient, common), value in zip(pairs, ctx.values, strict=True):
            if gradient is None and (common or _is_summed_elsewhere(held)):
                gradient = torch.zeros_like(value)
            finished.append(None if gradient is None else _finish(held, gradient, common))
        return None, None, *finished


def _is_summed_elsewhere(held: HeldExperts) -> bool:
    assert held.engine is not None
    copies = None if held.group is None else held.wrappers.averaging(held.group).copies
    return held.engine.layout.has_replicas or copies is not None


def _finish(held: HeldExperts, gradient: Tensor, common: bool) -> Tensor:
    """Turns the gradient from the rows that came here into that of the loss, as any wrapper averages it."""
    engine, group = held.engine, held.group
    assert engine is not None
    if common and group is not None:
        dist.all_reduce(gradient := packed(gradient), group=group)
    elif not common and engine.layout.has_replicas:
        if not held.is_stacked():
            raise ValueError(
                "hmoe: to train experts that have replicas, give each parameter a row for each slot."
            )
        gradient = transfer(engine, engine.layout.placement, gradient, engine.layout.placement, True)
    if group is None:
        return gradient
    # Only now, since a wrapper's first call may follow the experts'.
    averaging = held.wrappers.averaging(group)
    if averaging.copies is not None:
        dist.all_reduce(gradient := packed(gradient), group=averaging.copies)
        return gradient.mul_(averaging.scale / averaging.copies.size())
    return gradient if averaging.scale == 1 else gradient * averaging.scale


@operator(
    "finish_gradient(Tensor held, Tensor gradient, bool common) -> Tensor",
    lambda held, gradient, common: gradient.new_empty(gradient.shape),
)
def _finish_op(held: Tensor, gradient: Tensor, common: bool) -> Tensor:
    finished = _finish(target_of(held), gradient, common)
    return packed(finished) if finished is gradient else finished.contiguous()
