"""Makes a module of experts one rank's own, and changes which experts those are."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from ..ops.engine import Engine
from ..ops.placement import Placement
from ..ops.plan import Plan
from . import optimizers, wrappers
from .casting import apply_in_place
from .held import HeldExperts, held_by, held_within
from .running import run_experts, run_part
from .schedule import expect_new_weights
from .split_rules import moved
from .split_tensor import SplitTensor
from .state import keep_state_of

# What a split module needs of other packages. Importing hmoe_torch runs none of them.
installers: list[Callable[[], None]] = [wrappers.install, optimizers.install]


def hold(module: nn.Module, engine: Engine | None, common: Sequence[str] = ()) -> HeldExperts:
    """With no engine, the experts find theirs when they first need it."""
    held = HeldExperts(module, common)
    keep_state_of(module)
    vars(module)["_apply"] = partial(apply_in_place, module)
    if engine is not None:
        bind(held, engine)
    else:
        _install()  # since they may turn out to be split
    return held


def bind(held: HeldExperts, engine: Engine) -> None:
    held.bind(engine)
    if engine.size > 1:
        _install()
    for path, part in held.module.named_modules():
        holds_rows = any(isinstance(each, SplitTensor) for each in part.parameters())
        if path and holds_rows and "forward" not in vars(part):
            part.forward = partial(run_part, held, path, part, part.forward)


def _install() -> None:
    for install in installers:
        install()


def hold_for_layer(
    experts: nn.Module, engine: Engine, common: Sequence[str], before: nn.Module | None
) -> None:
    """`experts` are called with rows and a plan. They may be, or wrap, modules that are held already.

    A wrapper around the layer's experts from `before`, as peft makes, has seen tensors of the whole model's
    shape. So its own parameters are the whole model's too, unless they have a row for each slot.
    """
    inner = list(held_within(experts))
    covered = {id(parameter) for held in inner for parameter in held.module.parameters()}
    added = [parameter for parameter in experts.parameters() if id(parameter) not in covered]
    wraps_stacked = before in experts.modules() and all(held.is_stacked() for held in inner)
    slots = (len(engine.layout.experts),)
    if inner and (not added or (wraps_stacked and any(each.shape[:1] != slots for each in added))):
        for held in inner:
            bind(held, engine)
        return
    if unknown := set(common) - {name for name, _ in (*experts.named_parameters(), *experts.named_buffers())}:
        raise ValueError(f"hmoe: common names {sorted(unknown)}, but the experts have no such tensor.")
    for held in inner:
        held.retire()
    hold(experts, engine, common)
    # Not a closure, so that a deep copy calls the copy.
    experts.forward = partial(run_held, experts, experts.forward)


def run_held(experts: nn.Module, forward: Callable[..., Tensor], rows: Tensor, plan: Plan) -> Tensor:
    if (held := held_by(experts)) is None:
        return forward(rows, plan)
    return run_experts(held, lambda given: forward(given, plan), rows, plan)


def place_experts(model: nn.Module, table: Placement) -> None:
    """Moves the experts of all of a model's layers to `table`, and gives their dispatcher that table.

    Gradients move too, and an optimizer's state follows at its next step. Collective.
    """
    found = [
        held for held in held_within(model) if (e := held.find_engine()) and e.layout.total == table.experts
    ]
    if not found:
        raise ValueError(f"hmoe: {type(model).__name__} has no layer with {table.experts} experts.")
    for held in found:
        held.split_rows()
        if plain := [name for name, tensor in held.tensors().items() if not isinstance(tensor, SplitTensor)]:
            raise ValueError(
                f"hmoe: the experts' {plain[0]} has no row for each expert, so it cannot be moved."
            )
    for engine in dict.fromkeys(held.engine for held in found):
        assert engine is not None
        engine.set_placement(table)
    _install()  # even on one rank, an optimizer's state must now follow
    for held in found:
        assert held.engine is not None
        held.layout, held.earlier_samples = held.engine.layout, {}
        for tensor in held.tensors().values():
            gradient, tensor.grad = tensor.grad, None
            tensor.data = moved(tensor.detach(), held.layout)
            tensor.grad = None if gradient is None else moved(gradient, held.layout)
        held.whole_samples = held.sample() if held.whole_samples else {}
    expect_new_weights()
