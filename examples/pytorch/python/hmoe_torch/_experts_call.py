"""Serves transformers' call `experts(tokens, ids, weights)` with experts that are split over ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._backward import depending_on
from ._dispatch import Plan, combine, dispatch, dispatch_to_inbox
from ._dispatcher import Dispatcher
from ._held import held_by
from ._tags import LayerTag

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]


class ExpertsCall:
    """`forward` is the module's own arithmetic, which takes ids among this rank's experts."""

    def __init__(self, experts: nn.Module, forward: ExpertsForward, dispatcher: Dispatcher, tag: int) -> None:
        self._experts = experts
        self._forward = forward
        self.dispatcher = dispatcher
        self._tag = LayerTag(tag)

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        try:
            plan = self.dispatcher._plan(top_k_index, top_k_weights, self._tag.value, tokens=hidden_states)
        except TimeoutError as failure:
            raise TimeoutError(
                f"{failure} Every rank must call the model equally often; in generate, pass synced_gpus=True."
            ) from None
        rows = (dispatch if torch.is_grad_enabled() else dispatch_to_inbox)(plan, hidden_states)
        if (held := held_by(self._experts)) is None:
            return combine(plan, self._run(rows, plan))
        return combine(plan, held.run(lambda scaled: self._run(scaled, plan), rows))

    def _run_on_nothing(self, rows: Tensor) -> Tensor:
        output = torch.zeros_like(rows)
        if not torch.is_grad_enabled():
            return output
        if held_by(self._experts) is None and any(
            "." in name for name, _ in self._experts.named_parameters()
        ):
            # transformers may sum a submodule's gradient over the ranks, in a hook that only a call sets off.
            zeros = rows[:0].sum(0, keepdim=True)
            ids = zeros.new_zeros(1, 1, dtype=torch.int64)
            output = output + self._forward(zeros, ids, zeros.new_ones(1, 1))[:0].sum().to(rows.dtype)
        return depending_on(output, rows, self._experts)

    def _run(self, rows: Tensor, plan: Plan) -> Tensor:
        used = plan.host_offsets[-1]  # with fixed sizes, later rows hold no data
        if used == 0:
            return self._run_on_nothing(rows)
        # Each row is a token with one choice, whose weight combine applies.
        ids = torch.repeat_interleave(plan.offsets.diff().long(), output_size=used).unsqueeze(1)
        output = self._forward(rows if used == len(rows) else rows[:used], ids, rows.new_ones(used, 1))
        output = output.to(rows.dtype)
        return output if used == len(rows) else functional.pad(output, (0, 0, 0, len(rows) - used))
