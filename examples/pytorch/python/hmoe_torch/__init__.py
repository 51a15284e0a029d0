"""hmoe for PyTorch: routing, dispatch, combine and all-to-all as operators, a layer, and the expert-parallel
implementation "hmoe" for transformers. Importing it changes nothing in PyTorch or in transformers."""

from .integrations.transformers import saving as _saving
from .integrations.transformers.registration import register_ep_implementation
from .integrations.transformers.swap import swap_moe_blocks
from .nn import holding as _holding
from .nn.experts import SwiGLUExperts, grouped_linear
from .nn.held import expert_parameters
from .nn.holding import place_experts
from .nn.layer import MoE, Routing
from .nn.saving import whole_state_dict
from .nn.shadows import Shadows
from .nn.shard import ExpertShard
from .nn.split_tensor import SplitTensor
from .ops.combine import begin_combine, combine, combine_tokens
from .ops.counters import Counters
from .ops.dispatch import Inbox, TokenInbox, begin_dispatch, dispatch
from .ops.dispatcher import Dispatcher
from .ops.exchange import Communicator, Exchange, all_to_all
from .ops.formats import CodedRows, RowFormat, TokensToQuantize, quantize
from .ops.pending import Pending
from .ops.placement import (
    Balance,
    Placement,
    RebalanceReport,
    balanced_placement,
    experts_to_move,
    placement_with,
    placement_without,
    rank_loads,
    rebalanced_placement,
)
from .ops.plan import Plan
from .ops.replicas import expert_loads, move_experts, sum_replicas
from .ops.work_signal import WorkSignal
from .routing import gates
from .routing.capacity import Capacity, apply_capacity
from .routing.choose import Choices, choose, route, sparsemixer
from .routing.counts import count_experts, update_bias
from .routing.gates import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    GEMMA4,
    KOLIBRI1,
    LONGCAT_FLASH,
    MIXTRAL,
    QWEN3_MOE,
    ZAYA1,
    Gate,
)
from .routing.losses import alignment_loss, balance_loss, importance_and_load_loss, z_loss

__all__ = [
    "DEEPSEEK_V3",
    "DEEPSEEK_V4",
    "GEMMA4",
    "KOLIBRI1",
    "LONGCAT_FLASH",
    "MIXTRAL",
    "QWEN3_MOE",
    "ZAYA1",
    "Balance",
    "Capacity",
    "Choices",
    "CodedRows",
    "Communicator",
    "Counters",
    "Dispatcher",
    "Exchange",
    "ExpertShard",
    "Gate",
    "Inbox",
    "MoE",
    "Pending",
    "Placement",
    "Plan",
    "RebalanceReport",
    "Routing",
    "RowFormat",
    "Shadows",
    "SplitTensor",
    "SwiGLUExperts",
    "TokenInbox",
    "TokensToQuantize",
    "WorkSignal",
    "alignment_loss",
    "all_to_all",
    "apply_capacity",
    "balance_loss",
    "balanced_placement",
    "begin_combine",
    "begin_dispatch",
    "choose",
    "combine",
    "combine_tokens",
    "count_experts",
    "dispatch",
    "expert_loads",
    "expert_parameters",
    "experts_to_move",
    "gates",
    "grouped_linear",
    "importance_and_load_loss",
    "move_experts",
    "place_experts",
    "placement_with",
    "placement_without",
    "quantize",
    "rank_loads",
    "rebalanced_placement",
    "register_ep_implementation",
    "route",
    "sparsemixer",
    "sum_replicas",
    "swap_moe_blocks",
    "update_bias",
    "whole_state_dict",
    "z_loss",
]

_holding.installers.append(_saving.install)
register_ep_implementation()
