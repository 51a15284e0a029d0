"""Runs a layer by `dispatch_shared`, where all the experts' ranks should hold one batch.

That call needs the same bits on every rank. If it fails, it does so on all, and they run the layer by slices:
that allows for rounding, and names any other cause.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops.combine import combine
from ...ops.dispatch import Routed, dispatch_routed
from ...ops.dispatcher import Dispatcher
from ...ops.engine import FIRST_ROOM
from ...ops.private import hidden_from_modes
from .experts_call import CALL_EQUALLY_OFTEN, ExpertsCall

# Every rank reads all ranks' sums of all tokens, so a long batch is better sliced. These need no growth.
MOST_SHARED_TOKENS = FIRST_ROOM

Inputs = tuple[Tensor, Tensor, Tensor]  # tokens, ids and weights


class SharedCalls:
    """The state of one dispatcher's shared path, which changes alike on all ranks."""

    def __init__(self, dispatcher: Dispatcher, forced: bool) -> None:
        self._dispatcher = dispatcher
        self._forced = forced
        self._most_tokens = min(MOST_SHARED_TOKENS, dispatcher.engine.room)
        self._ranks_round_alike = True
        self._prepared_for: object = None

    def run(self, call: ExpertsCall, inputs: Inputs, by_slices: Callable[..., Tensor]) -> Tensor:
        if self._forced:
            return self._insist(call, inputs, by_slices)
        # A checkpoint must repeat its operations, which a failed attempt with gradients would prevent.
        if not self._ranks_round_alike or torch.is_grad_enabled():
            return by_slices(*inputs)
        self._prepare()
        if inputs[0].shape[0] > self._most_tokens:
            return by_slices(*inputs)
        if (output := self._attempt(call, *inputs)) is None:
            form = self._dispatcher.engine.form
            output = by_slices(*inputs)
            # Unless the dispatcher had to follow the tokens, rounding was the cause, and will be again.
            self._ranks_round_alike = self._dispatcher.engine.form != form
        return output

    def _insist(self, call: ExpertsCall, inputs: Inputs, by_slices: Callable[..., Tensor]) -> Tensor:
        if (output := self._attempt(call, *inputs)) is None:
            with torch.no_grad():
                by_slices(*inputs)
            output = self._attempt(call, *inputs, may_rebuild=True)
        if output is None:
            raise ValueError(
                'hmoe: path="shared" needs the same bits on all ranks, but their tokens or routings differ '
                'by rounding. Use path="automatic".'
            )
        return output

    def _prepare(self) -> None:
        """Has both paths allocate while the ranks are in one call. Unequal batches would stall in that."""
        engine = self._dispatcher.engine
        if (engine.form, engine.room) == self._prepared_for:
            return
        dtype, device, top_k, hidden = engine.form
        with hidden_from_modes():
            nowhere = torch.full((self._most_tokens, top_k), -1, device=device)
            zeros = torch.zeros(self._most_tokens, hidden, dtype=dtype, device=device)
            for send in (self._dispatcher.dispatch_shared, self._dispatcher.dispatch):
                combine(*send(nowhere, nowhere.float(), zeros))
        self._prepared_for = engine.form, engine.room

    def _attempt(
        self, call: ExpertsCall, tokens: Tensor, ids: Tensor, weights: Tensor, may_rebuild: bool = False
    ) -> Tensor | None:
        """None, on all ranks, if any has bad input, needs another dispatcher, or differs from a peer."""
        routed = Routed(call.experts.hmoe_channel, ids, weights)
        try:
            plan, rows = dispatch_routed(routed, "shared", tokens, one_stream=True, may_rebuild=may_rebuild)
        except ValueError:
            return None
        results = call.run_experts(plan, rows, weights.dtype)
        try:
            return combine(plan, results)
        except ValueError:
            return None
        except TimeoutError as failure:
            raise TimeoutError(f"{failure} {CALL_EQUALLY_OFTEN}") from None
