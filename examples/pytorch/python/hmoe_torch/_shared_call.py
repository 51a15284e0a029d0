"""Runs a layer by `dispatch_shared`, where all the experts' ranks should hold one batch.

That call needs the same bits on every rank, and cannot say why they differ. So a rank's tag covers its
tokens, and a rank with bad input takes part under a tag of its own. Either fails the one exchange on all
ranks, which then run the layer by slices: that allows for rounding, and names any other cause.
"""

import contextlib
import zlib
from array import array
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ._decoding import combine_results, keep
from ._dispatch import combine
from ._dispatcher import FIRST_ROOM, Dispatcher
from ._experts_call import CALL_EQUALLY_OFTEN, ExpertsCall
from ._place import hidden_from_modes
from ._shared_batch import compared_columns

# Every rank reads all ranks' sums of all tokens, so a long batch is better sliced. These need no growth.
MOST_SHARED_TOKENS = FIRST_ROOM

Inputs = tuple[Tensor, Tensor, Tensor]  # tokens, ids and weights


class SharedCalls:
    """The state of one dispatcher's shared path, which changes alike on all ranks."""

    def __init__(self, dispatcher: Dispatcher, forced: bool) -> None:
        self._dispatcher = dispatcher
        self._forced = forced
        self._most_tokens = min(MOST_SHARED_TOKENS, dispatcher._room)
        self._ranks_round_alike = True
        self._prepared_for: object = None

    def run(self, call: ExpertsCall, inputs: Inputs, by_slices: Callable[..., Tensor]) -> Tensor:
        if self._forced:
            return self._insist(call, inputs, by_slices)
        # A checkpoint must repeat its operations, which a failed attempt with gradients would prevent.
        if not self._ranks_round_alike or call.training or torch.is_grad_enabled():
            return by_slices(*inputs)
        self._prepare()
        if inputs[0].shape[0] > self._most_tokens:
            return by_slices(*inputs)
        if (output := self._attempt(call, *inputs)) is None:
            form = self._dispatcher._form
            output = by_slices(*inputs)
            # Unless the dispatcher had to follow the tokens, rounding was the cause, and will be again.
            self._ranks_round_alike = self._dispatcher._form != form
        return output

    def _insist(self, call: ExpertsCall, inputs: Inputs, by_slices: Callable[..., Tensor]) -> Tensor:
        self._prepare()
        if (output := self._attempt(call, *inputs)) is None:
            with torch.no_grad():
                by_slices(*inputs)
            output = self._attempt(call, *inputs)
        if output is None:
            raise ValueError(
                'hmoe: path="shared" needs the same bits on all ranks, but their tokens or routings differ '
                'by rounding. Use path="automatic".'
            )
        return output

    def _prepare(self) -> None:
        """Has both paths allocate with lengths that all ranks know. Unequal batches would stall in that."""
        built = self._dispatcher._form, self._dispatcher._room
        if built != self._prepared_for:
            self._send_nothing("shared", self._most_tokens, tag=0)
            self._send_nothing("direct", 0, tag=0)
            self._prepared_for = built

    def _attempt(self, call: ExpertsCall, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """None, on all ranks, if any has bad input, needs another dispatcher, or differs from a peer."""
        dispatcher = self._dispatcher
        try:
            tag = _fingerprint(tokens, call.tag)
            plan, lent = dispatcher._start("shared", ids, weights, tag, tokens=tokens, follows=False)
        except ValueError:
            assert dispatcher._group is not None
            self._send_nothing("shared", len(tokens), tag=dispatcher._group.rank())
            return None
        arrived = keep(plan, tokens, lent) if torch.is_grad_enabled() else lent
        results = call.run_experts(plan, arrived, weights.dtype)
        try:
            return combine_results(plan, results)
        except ValueError:
            return None
        except TimeoutError as failure:
            raise TimeoutError(f"{failure} {CALL_EQUALLY_OFTEN}") from None

    def _send_nothing(self, path: Literal["shared", "direct"], tokens: int, tag: int) -> None:
        dtype, device, top_k, hidden = self._dispatcher._form
        with hidden_from_modes(), torch.no_grad():
            nowhere = torch.full((tokens, top_k), -1, device=device)
            zeros = torch.zeros(tokens, hidden, dtype=dtype, device=device)
            plan, lent = self._dispatcher._start(path, nowhere, nowhere.float(), tag, tokens=zeros)
            with contextlib.suppress(ValueError):  # the tags differ
                combine(plan, lent[0])


def _fingerprint(tokens: Tensor, layer_tag: int) -> int:
    """On a GPU it waits for the stream, as the plan is about to."""
    values = [] if tokens.is_meta else compared_columns(tokens).flatten().tolist()
    return zlib.crc32(array("d", values), layer_tag)
