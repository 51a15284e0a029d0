"""An expert-parallel layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.combine import combine
from ..ops.dispatch import Routed, dispatch_routed
from ..ops.dispatcher import Dispatcher
from ..ops.formats import RowFormat, native_format, quantize
from ..routing.calls import draw_seed, first_token_of
from ..routing.capacity import Capacity, apply_capacity
from ..routing.choose import Choices, choose
from ..routing.counts import count_experts
from ..routing.gates import AnyGate, Gate, Sam
from ..routing.losses import alignment_loss, balance_loss, importance_and_load_loss, z_loss
from .casting import Conversion, sparing
from .checks import channel_for
from .held import held_within
from .holding import bind, hold_for_layer
from .shadows import Shadows, dispatch_with_shadows, weights_to_shadow

OwnGate = Callable[..., tuple[Tensor, Tensor]]
_ROUTERS = ("router.", "noise_router.", "gate.", "bias")


class Routing(NamedTuple):
    """What a layer's gate did with one batch. The losses carry no coefficient."""

    logits: Tensor | None  # [tokens, experts], if there is a router
    ids: Tensor  # [tokens, top_k] int32, with -1 for a choice that was dropped
    weights: Tensor  # [tokens, top_k] float32
    counts: Tensor  # int32: how often each column of the logits was chosen, before any choice was dropped
    loss: Tensor  # the one that goes with the gate, or 0 if it needs none
    z_loss: Tensor


class MoE(nn.Module):
    """Routes `[..., hidden]` tokens to experts on all ranks, and sums their answers. Collective.

    `router(tokens)` gives the logits, and `noise_router(tokens)` those of `NoisyTopK`'s noise. `gate` is one
    of the library's, or a callable that turns the logits, or with no router the tokens, into ids and weights.
    With `whole_batch`, the gate, the `capacity`, the counts and the losses look at all ranks' tokens.

    `experts(rows, plan)` runs `dispatcher.local_experts`. Its parameters and buffers count as this rank's
    own, but for those that `common` names, which every rank has. The gradients of all of them cover every
    rank's tokens; those of the router and the shared expert cover this rank's alone. `bias` stays float32
    when the layer is cast. With `check_weights` off, the ranks' routers may differ, and experts may repeat.

    With a `dispatch_format`, tokens travel in it, and are decoded for the experts. With a `combine_format`,
    the sums that cross the network travel in that. Gradients pass straight through both, and are not rounded.

    With `shadows`, each step may copy its hottest experts to the emptiest ranks. `experts` then sees a row
    of each tensor for each of `plan.local_experts`. Such a layer stays out of compiled graphs.
    """

    bias: Tensor | None
    shadows: Shadows | None

    def __init__(
        self,
        dispatcher: Dispatcher,
        gate: AnyGate | OwnGate,
        router: nn.Module | None,
        experts: nn.Module,
        *,
        bias: Tensor | None = None,
        noise_router: nn.Module | None = None,
        capacity: Capacity | None = None,
        whole_batch: bool = False,
        shared_expert: nn.Module | None = None,
        common: Sequence[str] = (),
        dispatch_format: RowFormat | None = None,
        combine_format: RowFormat | None = None,
        check_weights: bool = True,
        shadows: Shadows | None = None,
    ) -> None:
        super().__init__()
        native_format("dispatch_format", dispatch_format)
        native_format("combine_format", combine_format)
        _check_gate(dispatcher, gate, router, bias, capacity)
        self.dispatch_format = dispatch_format
        self.combine_format = combine_format
        self._common, self._check_weights = tuple(common), check_weights
        self.dispatcher = dispatcher
        self.gate = gate
        self.capacity = capacity
        self.whole_batch = whole_batch
        self.router = router
        self.experts = experts
        self.shared_expert = shared_expert
        self.noise_router = noise_router
        self.register_buffer("bias", bias)
        self._top_k = dispatcher.top_k
        self.shadows = shadows

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shadows" and value is not None:
            if not isinstance(value, Shadows):
                raise ValueError(f"hmoe: shadows is {value!r}; it must be a Shadows, with a rank's speeds.")
            weights_to_shadow(self.dispatcher, self.experts)
            self._uncompiled = torch.compiler.disable(
                MoE._run, reason="hmoe: a layer with shadows chooses them on the host, between two graphs."
            )
        elif name == "shadows":
            for held in held_within(self):
                held.has_shadows = False
        before = getattr(self, name, None)
        super().__setattr__(name, value)
        if name == "dispatcher":
            self.hmoe_channel = channel_for(value.engine, self, self, _ROUTERS, self._check_weights)
            for held in held_within(self):
                bind(held, value.engine)
        if name == "experts" and isinstance(value, nn.Module):
            hold_for_layer(value, self.dispatcher.engine, self._common, before)

    def _apply(self, convert: Conversion, recurse: bool = True) -> "MoE":
        return super()._apply(sparing(convert, [self.bias]), recurse)

    def forward(self, states: Tensor, *, return_routing: bool = False, **arrays: Any) -> Any:
        """Gives the output, and with `return_routing` a `Routing` too. `arrays` go to the gate."""
        if self.shadows is not None:
            return self._uncompiled(self, states, return_routing, arrays)
        return self._run(states, return_routing, arrays)

    def _run(self, states: Tensor, return_routing: bool, arrays: dict[str, Any]) -> Any:
        tokens = states.reshape(-1, states.shape[-1])
        logits = None if self.router is None else self.router(tokens)
        if isinstance(self.gate, AnyGate):
            arrays = self._with_own_arrays(self.gate, tokens, arrays)
        choices = self._choose(tokens, logits, arrays)
        ids, weights = choices.ids, choices.weights
        if self.capacity is not None:
            ids, weights = apply_capacity(ids, weights, self.capacity, self._batch_ranks())
        sent = tokens if self.dispatch_format is None else quantize(tokens, self.dispatch_format, decode=True)
        routed = Routed(self.hmoe_channel, ids, weights)
        if self.shadows is None:
            plan, rows = dispatch_routed(routed, self.dispatcher.layer_path, sent)
        else:
            plan, rows = dispatch_with_shadows(self.shadows, self.dispatcher, self.experts, routed, sent)
        rows = self.experts(rows, plan)
        addend = None if self.shared_expert is None else self.shared_expert(tokens)
        if isinstance(self.gate, Gate) and self.gate.identity_experts:
            kept = (tokens * choices.identity_weights[:, None]).to(rows.dtype)
            addend = kept if addend is None else addend + kept
        output = combine(plan, rows, addend, between_nodes=self.combine_format)
        output = output.view(*states.shape[:-1], rows.shape[1])
        if not return_routing:
            return output
        columns = self.dispatcher.experts if logits is None else logits.shape[1]
        counts = count_experts(choices.chosen_ids, columns, self._batch_ranks())
        return output, Routing(logits, ids, weights, counts, *self._losses(logits, choices, arrays))

    def _batch_ranks(self) -> Dispatcher | None:
        return self.dispatcher if self.whole_batch else None

    def _with_own_arrays(self, gate: AnyGate, tokens: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        own = {"training": self.training, "first_token": first_token_of(None, self.dispatcher)}
        if self.training and gate.draws:
            own["seed"] = draw_seed()  # which a loss may need too
        if self.noise_router is not None:
            own["noise_logits"] = self.noise_router(tokens)
        return own | given

    def _choose(self, tokens: Tensor, logits: Tensor | None, arrays: dict[str, Any]) -> Choices:
        if not isinstance(self.gate, AnyGate):
            ids, weights = self.gate(tokens if logits is None else logits, **arrays)
            return Choices(ids, weights, ids, weights.new_empty(0))
        if logits is None:
            logits = tokens.new_zeros(tokens.shape[0], self.dispatcher.experts)
        ranks = self.dispatcher if self.gate.depends_on_layout else self._batch_ranks()
        own: dict[str, Any] = {"bias": self.bias, "ranks": ranks}
        return choose(logits, self._top_k, self.gate, **own | arrays)

    def _losses(self, logits: Tensor | None, choices: Choices, arrays: dict[str, Any]) -> list[Tensor]:
        nothing = choices.weights.new_zeros((), dtype=torch.float32)
        if logits is None:
            return [nothing, nothing]
        batch: dict[str, Any] = {"mask": arrays.get("mask"), "ranks": self._batch_ranks()}
        name: Any = self.gate.loss if isinstance(self.gate, AnyGate) else AnyGate.loss
        top_k = choices.ids.shape[1]
        if name is None:
            loss = nothing
        elif isinstance(self.gate, Sam):
            loss = alignment_loss(logits, top_k, self.gate.groups, **batch)
        elif name == "importance_and_load":
            noise = {
                key: arrays[key]
                for key in ("noise_logits", "training", "seed", "first_token")
                if key in arrays
            }
            loss = importance_and_load_loss(logits, top_k, **noise, **batch)
        else:
            score = self.gate.score if isinstance(self.gate, Gate) else "softmax"
            loss = balance_loss(
                logits, top_k, formula=name, score=score, routed_ids=choices.chosen_ids, **batch
            )
        losses = [loss, z_loss(logits, **batch)]
        if not self.whole_batch:
            return losses
        # Every rank adds the whole batch's loss to its own, but gets only its tokens' part of the gradient.
        return [each.detach() + self.dispatcher.size * (each - each.detach()) for each in losses]


def _check_gate(
    dispatcher: Dispatcher, gate: object, router: object, bias: Tensor | None, capacity: Capacity | None
) -> None:
    if not (isinstance(gate, AnyGate) or callable(gate)) or isinstance(gate, type):
        raise ValueError(
            f"hmoe: gate is {gate!r}; it must be a Gate, an object of hmoe_torch.gates, or a callable."
        )
    if router is None and isinstance(gate, AnyGate) and gate.reads_logits:
        raise ValueError(f"hmoe: the gate {type(gate).__name__} reads logits, so it needs a router.")
    if bias is not None and not isinstance(gate, Gate):
        raise ValueError("hmoe: only a Gate takes a bias.")
    if capacity is not None and capacity.experts != dispatcher.experts:
        raise ValueError(
            f"hmoe: the capacity is for {capacity.experts} experts, but the dispatcher has "
            f"{dispatcher.experts}."
        )
