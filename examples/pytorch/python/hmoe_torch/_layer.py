"""An expert-parallel layer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._backward import depending_on
from ._dispatch import Plan, combine
from ._dispatcher import Dispatcher
from ._float32 import Conversion, sparing
from ._formats import RowFormat, native_format, quantize
from ._held import HeldExperts, held_by, held_within
from ._routing import Gate, route
from ._tags import LayerTag


class SwiGLUExperts(nn.Module):
    """One rank's experts: `gate_up` is `[experts, 2 * inner, hidden]`, `down` `[experts, hidden, inner]`.

    Outside an `MoE`, `dispatcher` says whose experts they are, if more than one dispatcher could fit.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        super().__init__()
        # A parameter stays the same object, since an optimizer may already hold it.
        self.gate_up = gate_up if isinstance(gate_up, nn.Parameter) else nn.Parameter(gate_up)
        self.down = down if isinstance(down, nn.Parameter) else nn.Parameter(down)
        self.activation = activation
        held = HeldExperts(self)
        if dispatcher is not None:
            held.bind(dispatcher)

    def forward(self, rows: Tensor, plan: Plan) -> Tensor:
        offsets = plan.host_offsets
        if len(offsets) - 1 != len(self.down):
            raise ValueError(
                f"hmoe: the module has {len(self.down)} experts, but this rank holds {len(offsets) - 1}."
            )
        return _run_held(self, self._each_in_turn, rows, plan)

    def _each_in_turn(self, rows: Tensor, plan: Plan) -> Tensor:
        offsets = plan.host_offsets
        busy = [(expert, end - start) for expert, (start, end) in enumerate(pairwise(offsets)) if end > start]
        *segments, unused = rows.split([*(size for _, size in busy), len(rows) - offsets[-1]])
        gate_up, down = self.gate_up, self.down
        if torch.is_grad_enabled():
            # Indexing would make a gradient of the whole tensor's size for each expert.
            gate_up, down = gate_up.unbind(), down.unbind()
        outputs = []
        for (expert, _), segment in zip(busy, segments, strict=True):
            gate, up = functional.linear(segment, gate_up[expert]).chunk(2, dim=1)
            outputs.append(functional.linear(self.activation(gate) * up, down[expert]))
        if outputs and len(unused) == 0:
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        device = rows.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
        padded = torch.cat([*outputs, unused.new_zeros(len(unused), self.down.shape[1], dtype=dtype)])
        return padded if outputs or not torch.is_grad_enabled() else depending_on(padded, rows, self)


def _run_held(experts: nn.Module, forward: Callable[..., Tensor], rows: Tensor, plan: Plan) -> Tensor:
    if (held := held_by(experts)) is None:
        return forward(rows, plan)
    held.bind(plan._dispatcher)
    return held.run(lambda scaled: forward(scaled, plan), rows)


class MoE(nn.Module):
    """Routes `[..., hidden]` tokens to experts on all ranks, and sums their answers. Collective.

    `router(tokens)` gives the logits, and `experts(rows, plan)` runs `dispatcher.local_experts`. Its
    parameters and buffers count as this rank's own, but for those that `common` names, which every rank has.
    The gradients of all of them cover every rank's tokens; those of the router and the shared expert cover
    this rank's alone. `bias` stays float32 when the layer is cast.

    With a `dispatch_format`, tokens travel in it, and are decoded for the experts. With a `combine_format`,
    the sums that cross the network travel in that. Gradients pass straight through both, and are not rounded.
    """

    bias: Tensor | None

    def __init__(
        self,
        dispatcher: Dispatcher,
        gate: Gate,
        router: nn.Module,
        experts: nn.Module,
        *,
        bias: Tensor | None = None,
        shared_expert: nn.Module | None = None,
        common: Sequence[str] = (),
        dispatch_format: RowFormat | None = None,
        combine_format: RowFormat | None = None,
    ) -> None:
        super().__init__()
        native_format("dispatch_format", dispatch_format)
        native_format("combine_format", combine_format)
        self.dispatch_format = dispatch_format
        self.combine_format = combine_format
        self.dispatcher = dispatcher
        self.gate = gate
        self.router = router
        self._common = tuple(common)
        self.experts = experts
        self.shared_expert = shared_expert
        self.register_buffer("bias", bias)
        self._top_k = dispatcher.top_k
        self._tag = LayerTag(dispatcher._new_tag())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "experts" and isinstance(value, nn.Module):
            _hold(value, self.dispatcher, self._common)

    def _apply(self, convert: Conversion, recurse: bool = True) -> "MoE":
        return super()._apply(sparing(convert, [self.bias]), recurse)

    def forward(self, states: Tensor) -> Tensor:
        tokens = states.reshape(-1, states.shape[-1])
        ids, weights = route(self.router(tokens), self._top_k, self.gate, self.bias)
        sent = tokens if self.dispatch_format is None else quantize(tokens, self.dispatch_format, decode=True)
        plan, (rows,) = self.dispatcher._dispatch_for_layer(
            ids, weights, sent, self._tag.value, training=self.training
        )
        rows = self.experts(rows, plan)
        shared = None if self.shared_expert is None else self.shared_expert(tokens)
        output = combine(plan, rows, shared, between_nodes=self.combine_format)
        return output.view(*states.shape[:-1], rows.shape[1])


def _hold(experts: nn.Module, dispatcher: Dispatcher, common: Sequence[str]) -> None:
    inner = list(held_within(experts))
    covered = {id(parameter) for held in inner for parameter in held.module.parameters()}
    if not inner or any(id(parameter) not in covered for parameter in experts.parameters()):
        if unknown := set(common) - {
            name for name, _ in (*experts.named_parameters(), *experts.named_buffers())
        }:
            raise ValueError(f"hmoe: common names {sorted(unknown)}, but the experts have no such tensor.")
        for held in inner:
            held.retire()
        inner = [HeldExperts(experts, common)]
        # Not a closure, so that a deep copy calls the copy.
        experts.forward = partial(_run_held, experts, experts.forward)
    for held in inner:
        held.bind(dispatcher)
