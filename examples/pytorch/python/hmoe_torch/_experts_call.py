"""Serves transformers' call `experts(tokens, ids, weights)` with experts that are split over ranks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._backward import depending_on
from ._decoding import combine_results
from ._dispatch import Plan
from ._dispatcher import Dispatcher
from ._held import held_by
from ._tags import LayerTag

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]

FEW_ROWS = 64  # for which Python lists the slots sooner than six of PyTorch's operators start
CALL_EQUALLY_OFTEN = "Every rank must call the model equally often; in generate, pass synced_gpus=True."


class ExpertsCall:
    """`forward` is the module's own arithmetic, which takes ids among this rank's experts."""

    def __init__(self, experts: nn.Module, forward: ExpertsForward, dispatcher: Dispatcher, tag: int) -> None:
        self._experts = experts
        self._forward = forward
        self.dispatcher = dispatcher
        self._tag = LayerTag(tag)

    @property
    def tag(self) -> int:
        return self._tag.value

    @property
    def training(self) -> bool:
        return self._experts.training

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        try:
            plan, arrived = self.dispatcher._dispatch_for_layer(
                top_k_index, top_k_weights, hidden_states, self.tag, training=self.training, lends=True
            )
        except TimeoutError as failure:
            raise TimeoutError(f"{failure} {CALL_EQUALLY_OFTEN}") from None
        return combine_results(plan, self.run_experts(plan, arrived, top_k_weights.dtype))

    def run_experts(self, plan: Plan, arrived: Sequence[Tensor], weights_dtype: torch.dtype) -> Tensor:
        """`arrived` is the rows, and their weights if the experts apply those."""
        rows = arrived[0]
        weights = arrived[1].to(weights_dtype) if len(arrived) > 1 else None
        if (held := held_by(self._experts)) is None:
            return self._run(rows, weights, plan)
        return held.run(lambda scaled: self._run(scaled, weights, plan), rows)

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

    def _run(self, rows: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
        offsets = plan.host_offsets
        used = offsets[-1]  # with fixed sizes, later rows hold no data
        if used == 0:
            return self._run_on_nothing(rows)
        # Each row is a token with one choice. If its weight has not come with it, combine applies that.
        ids = _slot_of_each_row(plan, offsets, rows.is_cpu)
        if weights is None:
            weights = rows.new_ones(used, 1)
        spare = rows.shape[0] - used
        if spare == 0:
            return self._forward(rows, ids, weights).to(rows.dtype)
        output = self._forward(rows[:used], ids, weights[:used]).to(rows.dtype)
        return functional.pad(output, (0, 0, 0, spare))


def _slot_of_each_row(plan: Plan, offsets: list[int], on_cpu: bool) -> Tensor:
    if on_cpu and offsets[-1] <= FEW_ROWS:
        slots = [[slot] for slot, (start, end) in enumerate(pairwise(offsets)) for _ in range(start, end)]
        return torch.tensor(slots, dtype=torch.int64, device="cpu")
    return torch.repeat_interleave(plan.offsets.diff().long(), output_size=offsets[-1]).unsqueeze(1)
