"""Keeps an optimizer's state for the experts with the rank that holds them."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .held import HeldExperts, live_held
from .own_gradients import ExpertGradient
from .schedule import expect_new_weights, is_due
from .split_tensor import SplitTensor
from .state import labelled, own_form

_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def split_parameters(optimizer: Optimizer) -> Iterator[tuple[int, Tensor, HeldExperts]]:
    """Each with its number in the optimizer's `state_dict`."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    given = set(map(id, parameters))
    # Another optimizer's experts are not asked which are split, since they may not know their dispatcher yet.
    concerned = [held for held in live_held if not given.isdisjoint(map(id, held.module.parameters()))]
    owners = {
        id(parameter): held
        for held in concerned
        for parameter in held.parameters().values()
        if held.group is not None or isinstance(parameter, SplitTensor)
    }
    for number, parameter in enumerate(parameters):
        if (held := owners.get(id(parameter))) is not None:
            yield number, parameter, held


def _before_step(optimizer: Optimizer, *_: object) -> None:
    torch.compiler.disable(_prepare)(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    if optimizer not in _steps:
        optimizer.register_state_dict_post_hook(_label_state)
    _steps[optimizer] = _steps.get(optimizer, 0) + 1
    if is_due(_steps[optimizer]):
        expect_new_weights()
    experts = list(split_parameters(optimizer))
    for _, parameter, held in experts:
        if not isinstance(parameter, SplitTensor):
            held.optimizers[type(optimizer).__name__] = optimizer
        # State that was loaded, or made before the experts were split or moved, is not yet this rank's part.
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 0:
                state[name] = own_form(held, f"the optimizer's {name}", value, _like(parameter, value))
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter.grad, ExpertGradient):  # only clipping needs the mark
                parameter.grad = parameter.grad.as_subclass(Tensor)
        # One kernel cannot take both the experts and what `fully_shard` has split.
        mixed = experts and len({isinstance(p, DTensor) for p in group["params"]}) > 1
        if mixed and group.get("foreach", False) is None:
            group["foreach"] = False


def _like(parameter: Tensor, state: Tensor) -> Tensor:
    """A factored optimizer keeps tensors of other shapes. A labelled one has a dimension for the rank."""
    if isinstance(parameter, SplitTensor):
        return parameter
    labelled_by_rank = isinstance(state, DTensor) or state.dim() > parameter.dim()
    return parameter.new_empty(state.shape[1:], device="meta") if labelled_by_rank else state


def _label_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, parameter, held in split_parameters(optimizer):
        if number in saved["state"]:
            saved["state"][number] = {
                name: labelled(held, value) if _is_own(parameter, value) else value
                for name, value in saved["state"][number].items()
            }


def _is_own(parameter: Tensor, value: Any) -> bool:
    """Not a step count, and not what was loaded since the last step."""
    if isinstance(parameter, SplitTensor):
        return isinstance(value, SplitTensor)
    return type(value) is Tensor and 0 < value.dim() <= parameter.dim()
