"""A backend for Megatron-Core's flex dispatcher. Call `register()`, and name the backend "hmoe"."""

import functools
from typing import Any

import megatron.core
import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.combine import combine
from ..ops.dispatch import Routed, dispatch_routed
from ..ops.exchange import Exchange
from ..ops.placement import Placement
from .plugins import TRAINING_TIMEOUT, layer_channel, refuse, require_version

BACKEND = "hmoe"


class HmoeManager:
    """Has the methods of Megatron's `_DispatchManager`. Rows arrive by expert, so nothing is permuted."""

    def __init__(self, group: dist.ProcessGroup, copies: int, config: Any, exchange: Exchange) -> None:
        """Megatron counts each of an expert's tensor-parallel `copies` as an expert, and chooses them all."""
        unsupported = {
            "moe_pad_expert_input_to_capacity": config.moe_pad_expert_input_to_capacity,
            "moe_router_padding_for_quantization": config.moe_router_padding_for_quantization,
            'moe_router_dtype="fp64"': config.moe_router_dtype == "fp64",
            "overlap_moe_expert_parallel_comm": config.overlap_moe_expert_parallel_comm,
            "CUDA graphs": config.cuda_graph_impl != "none",
        }
        refuse("Megatron-Core", unsupported)
        self.top_k = copies * config.moe_router_topk
        self.channel = layer_channel(
            group,
            Placement.even(copies * config.num_moe_experts, group.size()),
            top_k=self.top_k,
            hidden=config.moe_latent_size or config.hidden_size,
            dtype=config.params_dtype,
            weighting="expert",
            exchange=exchange,
        )
        self.plan: Any = None

    def setup_metadata(self, routing_map: Tensor, probs: Tensor, *_: object, **__: object) -> None:
        """The map says what was chosen. The probabilities cannot, since a chosen one may be zero."""
        chosen = routing_map.flatten(1)
        ids = chosen.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        self.token_probs = probs.flatten(1).gather(1, ids)
        # A token with more choices than there is room for gets a bad id, which raises on all ranks.
        too_many = chosen.sum(1, keepdim=True) > self.top_k
        self.ids = torch.where(chosen.gather(1, ids), ids, -1).masked_fill(too_many, chosen.shape[1])

    def dispatch(self, hidden_states: Tensor, *_: bool) -> Tensor:
        routed = Routed(self.channel, self.ids, self.token_probs)
        self.plan, rows = dispatch_routed(routed, "direct", hidden_states)
        self.dispatched_probs = self.plan.row_weights.to(self.token_probs.dtype)
        return rows

    def get_permuted_hidden_states_by_experts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, self.dispatched_probs

    def get_number_of_tokens_per_expert(self) -> Tensor:
        return torch.tensor(self.plan.host_counts, device="cpu")

    def get_restored_hidden_states_by_experts(self, rows: Tensor) -> Tensor:
        return rows

    def combine(self, rows: Tensor, *_: bool) -> Tensor:
        plan, self.plan = self.plan, None
        del self.ids, self.token_probs, self.dispatched_probs  # which would keep the step's graph alive
        return combine(plan, rows)


def register(exchange: Exchange = Exchange(timeout=TRAINING_TIMEOUT)) -> None:  # noqa: B008 (it is frozen)
    """Lets layers built from now on have `moe_flex_dispatcher_backend="hmoe"`. Others are unchanged."""
    require_version("Megatron-Core", megatron.core.__version__, "0.16")
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher, MoETokenDispatcher

    # Megatron has no registry: its constructor knows each backend by name.
    construct = getattr(MoEFlexTokenDispatcher.__init__, "__wrapped__", MoEFlexTokenDispatcher.__init__)

    @functools.wraps(construct)
    def construct_with_hmoe(
        self: Any,
        num_local_experts: int,
        local_expert_indices: list[int],
        config: Any,
        pg_collection: Any = None,
    ) -> None:
        if config.moe_flex_dispatcher_backend != BACKEND:
            return construct(self, num_local_experts, local_expert_indices, config, pg_collection)
        MoETokenDispatcher.__init__(self, config, pg_collection)
        self.num_local_experts, self.local_expert_indices = num_local_experts, local_expert_indices
        self._comm_manager = HmoeManager(self.tp_ep_group, self.tp_size, config, exchange)

    MoEFlexTokenDispatcher.__init__ = construct_with_hmoe
