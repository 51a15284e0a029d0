"""Serves transformers' call `experts(tokens, ids, weights)` with experts that are split over ranks."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...nn.held import held_by
from ...nn.running import depending_on, run_experts
from ...ops.combine import combine
from ...ops.dispatch import Routed, dispatch_routed
from ...ops.dispatcher import Dispatcher
from ...ops.plan import Plan

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]

FEW_ROWS = 64  # for which Python lists the slots sooner than six of PyTorch's operators start
CALL_EQUALLY_OFTEN = "Every rank must call the model equally often; in generate, pass synced_gpus=True."


class ExpertsCall:
    """`forward` is the module's own arithmetic, which takes ids among this rank's experts."""

    def __init__(self, experts: nn.Module, forward: ExpertsForward, dispatcher: Dispatcher) -> None:
        self.experts = experts  # which has its channel
        self._forward = forward
        self._dispatcher = dispatcher

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed = Routed(self.experts.hmoe_channel, top_k_index, top_k_weights)
        try:
            plan, rows = dispatch_routed(routed, self._dispatcher.layer_path, hidden_states, one_stream=True)
        except TimeoutError as failure:
            raise TimeoutError(f"{failure} {CALL_EQUALLY_OFTEN}") from None
        return combine(plan, self.run_experts(plan, rows, top_k_weights.dtype))

    def run_experts(self, plan: Plan, rows: Tensor, weights_dtype: torch.dtype) -> Tensor:
        weighs = plan.engine.options.weighting == "expert"
        weights = plan.row_weights[:, None].to(weights_dtype) if weighs else rows.new_ones(rows.shape[0], 1)
        if (held := held_by(self.experts)) is None:
            return self._run(rows, weights, plan)
        if self.experts.num_experts != len(plan.layout.experts):  # since the placement has changed
            self.experts.num_experts = len(plan.layout.experts)
        return run_experts(held, lambda given: self._run(given, weights, plan), rows, plan)

    def _run_on_nothing(self, rows: Tensor, weights: Tensor) -> Tensor:
        output = torch.zeros_like(rows)
        if not torch.is_grad_enabled():
            return output
        if held_by(self.experts) is not None:
            return output  # which `run_experts` ties to the rows and the parameters
        if any("." in name for name, _ in self.experts.named_parameters()):
            # transformers may sum a submodule's gradient over the ranks, in a hook that only a call sets off.
            zeros = rows[:0].sum(0, keepdim=True)
            ids = zeros.new_zeros(1, 1, dtype=torch.int64)
            output = output + self._forward(zeros, ids, zeros.new_ones(1, 1))[:0].sum().to(rows.dtype)
        return depending_on(output, [rows, weights, *self.experts.parameters()])

    def _run(self, rows: Tensor, weights: Tensor, plan: Plan) -> Tensor:
        """Each row is a token with one choice. If its weight has not come with it, combine applies that."""
        if plan.is_traced:
            slots = plan.row_slots[:, None]
            return self._forward(rows.where(slots >= 0, 0), slots.clamp(min=0).long(), weights).to(rows.dtype)
        offsets = plan.host_offsets
        used = offsets[-1]  # with fixed sizes, later rows hold no data
        if used == 0:
            return self._run_on_nothing(rows, weights)
        ids = _slot_of_each_row(plan, offsets, rows.is_cpu)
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
