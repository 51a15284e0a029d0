"""hmoe's dispatch and combine, as the steps before and after vLLM's own kernel for the experts."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEPrepareAndFinalizeModular,
)

from ...ops.combine import combine, combine_tokens
from ...ops.dispatch import Routed, dispatch_routed
from ...ops.exchange import Exchange
from ...ops.groups import gather_objects
from ...ops.placement import Placement
from ..plugins import layer_channel


class Mover(FusedMoEPrepareAndFinalizeModular):
    """Takes tokens to the experts that `group` holds, and leaves out their other choices. Collective.

    Ranks of a tensor-parallel group that have the same tokens are each in another `group`. vLLM's own
    all-reduce after the layer adds up their sums, along with their parts of any shared expert.
    """

    activation_format = FusedMoEActivationFormat.Standard
    path: str

    def __init__(self, moe: Any, expert_map: Tensor, group: dist.ProcessGroup, timeout: float) -> None:
        slots = expert_map.tolist()
        held = sorted((expert for expert, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
        held_by_rank = gather_objects(group, held)
        # hmoe numbers only the group's experts.
        numbers = {expert: number for number, expert in enumerate(itertools.chain(*held_by_rank))}
        self.channel = layer_channel(
            group,
            Placement(len(numbers), [[numbers[expert] for expert in each] for each in held_by_rank]),
            top_k=moe.experts_per_token,
            hidden=moe.hidden_dim,
            dtype=moe.in_dtype,
            device=expert_map.device,
            exchange=Exchange(timeout=timeout),
        )
        # An index of -1 reads a table's last entry.
        self.numbers = expert_map.new_tensor([numbers.get(expert, -1) for expert in range(len(slots))] + [-1])
        self.experts_of_slots = expert_map.new_tensor([*held, slots.index(-1)])
        self.plan: Any = None

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def max_num_tokens_per_rank(self) -> None:
        return None

    def num_dispatchers(self) -> int:
        return self.channel.engine.size

    def output_is_reduced(self) -> bool:
        return False

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor,
        apply_router_weight_on_input: bool,
        quant_config: object,
        defer_input_quant: bool = False,
    ) -> tuple[Tensor, None, None, Tensor, Tensor]:
        if apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise ValueError("hmoe: vLLM weighs the experts' inputs only with one choice for each token.")
            a1, topk_weights = a1 * topk_weights.to(a1.dtype), torch.ones_like(topk_weights)
        routed = Routed(self.channel, self.numbers[topk_ids], topk_weights)
        inbox = dispatch_routed(routed, self.path, a1, one_stream=True)
        self.plan = inbox.plan
        return inbox.rows.contiguous(), None, None, *self.choices_of(inbox)

    def choices_of(self, inbox: Any) -> tuple[Tensor, Tensor]:
        """The ids and weights of the rows, as the kernel takes them."""
        raise NotImplementedError

    def finalize(self, output: Tensor, fused_expert_output: Tensor, *_: object) -> None:
        """Both kernels have already weighed and summed each row's choices."""
        plan, self.plan = self.plan, None
        output.copy_((combine_tokens if self.path == "tokens" else combine)(plan, fused_expert_output))


class ByChoice(Mover):
    """The CPU's kernel reads no `expert_map` and skips no id, so each row has one choice: its slot."""

    path = "direct"

    def choices_of(self, inbox: Any) -> tuple[Tensor, Tensor]:
        slots = torch.repeat_interleave(inbox.plan.counts, output_size=len(inbox.rows)).view(-1, 1)
        return slots, torch.ones_like(slots, dtype=torch.float32)


class ByToken(Mover):
    """The GPU's kernel takes a row for each token, and skips an expert that `expert_map` puts elsewhere."""

    path = "tokens"

    def choices_of(self, inbox: Any) -> tuple[Tensor, Tensor]:
        return self.experts_of_slots[inbox.slots], inbox.weights
