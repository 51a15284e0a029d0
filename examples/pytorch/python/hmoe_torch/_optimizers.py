"""Keeps an optimizer's state for the experts with the rank that holds them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._dispatcher import live_dispatchers
from ._held import HeldExperts, live_held

# By class name, so that none need be imported.
_UNSUITABLE = {
    "ZeroRedundancyOptimizer": "would overwrite each rank's experts with one rank's",
    "LBFGS": "would take another step on each rank",
    "Adafactor": "would scale its step by one rank's experts, and so depend on the number of ranks",
}


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def split_parameters(optimizer: Optimizer) -> Iterator[tuple[int, Tensor, HeldExperts]]:
    """Each with its number in the optimizer's `state_dict`."""
    if not live_held:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    given = set(map(id, parameters))
    # Another optimizer's experts are not asked which are split, since they may not know their dispatcher yet.
    concerned = [held for held in live_held if not given.isdisjoint(map(id, held.module.parameters()))]
    owners = {id(parameter): held for held in concerned for parameter in held.parameters()}
    for number, parameter in enumerate(parameters):
        if (held := owners.get(id(parameter))) is not None:
            yield number, parameter, held


def _before_step(optimizer: Optimizer, *arguments: object) -> None:
    for dispatcher in live_dispatchers:
        dispatcher._check()
    experts = list(split_parameters(optimizer))
    if not experts:
        return
    for kind in type(optimizer).__mro__:
        # Experts that are separate modules are whole tensors, which is all that Adafactor needs.
        if kind.__name__ == "Adafactor" and not any(held.has_row_per_expert(p) for _, p, held in experts):
            break
        if kind.__name__ in _UNSUITABLE:
            raise ValueError(
                f"hmoe: {kind.__name__} {_UNSUITABLE[kind.__name__]}. "
                "Give the experts to an optimizer of their own, such as AdamW."
            )
    # State that was loaded, or made before the experts were split, is not yet this rank's part.
    for _, parameter, held in experts:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, DTensor) or (
                isinstance(value, Tensor) and value.dim() and value.shape != parameter.shape
            ):
                state[name] = held.own_part(f"the optimizer's {name}", value, _like(parameter, value))
    if _label_state not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_label_state)
    for group in optimizer.param_groups:
        # One kernel cannot take both the plain experts and what `fully_shard` has split.
        if len({isinstance(p, DTensor) for p in group["params"]}) > 1 and group.get("foreach", False) is None:
            group["foreach"] = False


def _like(parameter: Tensor, state: Tensor) -> Tensor:
    """A factored optimizer keeps a row per expert too, but of another shape."""
    same_rows = parameter.dim() > 0 and state.dim() == parameter.dim()
    return parameter.new_empty(len(parameter), *state.shape[1:], device="meta") if same_rows else parameter


def _label_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, _, held in split_parameters(optimizer):
        if number in saved["state"]:
            saved["state"][number] = {
                name: held.shard(value) if _is_own(held, value) else value
                for name, value in saved["state"][number].items()
            }


def _is_own(held: HeldExperts, value: object) -> bool:
    """Not a step count, and not what was loaded since the last step."""
    plain = isinstance(value, Tensor) and not isinstance(value, DTensor) and value.dim() > 0
    return plain and any(value.shape[:1] == p.shape[:1] for p in held.parameters())  # type: ignore[attr-defined]
