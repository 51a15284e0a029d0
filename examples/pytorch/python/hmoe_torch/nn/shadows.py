"""Copies a step's hottest experts to the emptiest ranks, for that step alone.

Only the step's plan has the shadows. The dispatcher's placement and the parameters never change, so layers
that share the dispatcher, wrappers, optimizers and files do not see them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dispatch import Inbox, Routed, Sent, dispatch_routed
from ..ops.dispatcher import Dispatcher
from ..ops.engine import Channel
from ..ops.formats import TokensToQuantize
from ..ops.placement import Layout, Placement, shadowed_placement
from ..ops.plan import Plan
from ..ops.private import hidden_from_modes
from ..ops.replicas import transfer
from ..routing.counts import count_experts
from .held import held_within
from .split_tensor import SplitTensor


@dataclass(frozen=True, kw_only=True)
class Shadows:
    """The fields of `hmoe::shadow_options` that a layer cannot see for itself. All ranks give the same."""

    flops_per_second: float  # a rank's rate on the experts' matrix products
    bytes_per_second: float  # the bandwidth of a rank's link
    max_shadows: int = 2  # on one rank; each may take as much memory as an expert
    flops_per_row: float = 0.0  # an expert's forward work on one row; 0 means twice its parameters

    def __post_init__(self) -> None:
        shadowed_placement([0], Placement.even(1, 1), self.costs([0]))  # which names a bad field

    def costs(self, nodes: Sequence[int], **sizes: int) -> SimpleNamespace:
        least = {"hidden": 1, "expert_parameters": 1, "element_bytes": 1, "parameter_bytes": 1}
        return SimpleNamespace(**vars(self), **least | sizes, nodes=nodes, training=torch.is_grad_enabled())


def weights_to_shadow(dispatcher: Dispatcher, experts: nn.Module) -> list[Tensor]:
    """The tensors that a shadow needs. Raises if these experts, or this dispatcher, can have none."""
    if dispatcher.sizing == "fixed":
        raise ValueError("hmoe: shadows are chosen on the host at each step, so they need exact sizes.")
    if dispatcher.path == "direct":
        raise ValueError('hmoe: only a plan shares rows out among shadows, so path cannot be "direct".')
    found = []
    for held in held_within(experts):
        for name, tensor in held.tensors().items():
            if not (isinstance(tensor, SplitTensor) or (dispatcher.size == 1 and held.is_stacked())):
                raise ValueError(
                    f"hmoe: the experts' {name} has no row for each expert, so a shadow cannot get it. Stack "
                    "the experts' weights, and name what all experts share in MoE(..., common=...)."
                )
            found.append(tensor)
    if not found:
        raise ValueError(
            "hmoe: the experts have no parameters or buffers, so a shadow could not be told apart."
        )
    return found


def dispatch_with_shadows(
    shadows: Shadows, dispatcher: Dispatcher, experts: nn.Module, routed: Routed, sent: Sent
) -> Inbox:
    """The plan has a slot for each shadow, after this rank's own. `with_shadows` brings their weights."""
    engine, weights = dispatcher.engine, weights_to_shadow(dispatcher, experts)
    _require_agreement(shadows, routed.channel)
    for held in held_within(experts):
        held.has_shadows = True
    tokens = sent.tokens if isinstance(sent, TokensToQuantize) else sent
    assert isinstance(tokens, Tensor)
    costs = shadows.costs(
        dispatcher.nodes,
        hidden=tokens.shape[1],
        element_bytes=tokens.element_size(),
        expert_parameters=sum(math.prod(each.shape[1:]) for each in weights),
        parameter_bytes=max(weights, key=torch.numel).element_size(),
    )
    table = shadowed_placement(_loads(dispatcher, routed.ids, tokens.device), dispatcher.placement, costs)
    if table == dispatcher.placement:
        return dispatch_routed(routed, dispatcher.layer_path, sent)
    with hidden_from_modes():
        engine.reserve_slots(max(map(len, dispatcher.placement.experts_of_rank)) + shadows.max_shadows)
    routed.channel.table = table
    try:
        inbox = dispatch_routed(routed, "planned", sent)
    finally:
        routed.channel.table = None
    inbox.plan.layout = Layout(table, engine.rank, engine.layout.engine_key)
    return inbox


def _require_agreement(shadows: Shadows, channel: Channel) -> None:
    """Ranks with other speeds would some day choose other tables."""
    if channel.agreed_shadows == shadows:
        return
    with hidden_from_modes():
        given = channel.engine.gather_objects(f"the shadows of layer {channel.tag}", shadows)
    for rank, each in enumerate(given):
        if each != given[0]:
            raise ValueError(
                f"hmoe: all ranks must give the same shadows, but rank 0 has {given[0]} "
                f"and rank {rank} {each}."
            )
    channel.agreed_shadows = shadows


def _loads(dispatcher: Dispatcher, ids: Tensor, device: torch.device) -> Tensor:
    """Bad ids count for nothing here, so that the dispatch can tell all ranks of them."""
    column = ids.detach().to(device, torch.int64).reshape(-1, 1)
    valid = (column >= 0) & (column < dispatcher.experts)
    return count_experts(column.where(valid, -1), dispatcher.experts, dispatcher)


def with_shadows(plan: Plan, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """From a row for each of this rank's own slots to one for each of the plan's. Collective, both ways."""
    return _Shadow.apply(plan.engine, plan.home, plan.layout, *weights)


def run_with_shadows(plan: Plan, forward: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Experts that ask the dispatcher for their slots get the plan's."""
    before, plan.engine.running_layout = plan.engine.running_layout, plan.layout
    try:
        return forward(rows)
    finally:
        plan.engine.running_layout = before


class _Shadow(torch.autograd.Function):
    """One step for all the weights, so that the ranks sum them in one order whichever experts ran."""

    @staticmethod
    def forward(ctx: Any, engine: Any, home: Layout, wide: Layout, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.engine, ctx.home, ctx.wide = engine, home, wide
        in_place = len(wide.experts) == len(home.experts)  # a rank with no shadow only sends
        with hidden_from_modes():
            moved = [transfer(engine, home.placement, w, wide.placement, False, in_place) for w in weights]
        moved = [each.view_as(each) for each in moved]
        trained = ctx.needs_input_grad[-len(weights) :]
        ctx.mark_non_differentiable(
            *(each for each, needed in zip(moved, trained, strict=True) if not needed)
        )
        return tuple(moved)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        home, sums = ctx.home, []
        # Lasting replicas are summed afterwards, so only the first of each expert's may have its total.
        later = sorted(set(range(len(home.experts))) - set(home.first_slots[home.rank]))
        for gradient, needed in zip(gradients, ctx.needs_input_grad[-len(gradients) :], strict=True):
            total = (
                transfer(ctx.engine, ctx.wide.placement, gradient, home.placement, True) if needed else None
            )
            if total is not None and later:
                total[later] = 0
            sums.append(total)
        return None, None, None, *sums
