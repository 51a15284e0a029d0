"""hmoe for PyTorch: routing, dispatch, combine and all-to-all as autograd functions, a layer, and the
expert-parallel implementation "hmoe" for transformers."""

from . import _optimizers, _transformers_saving, _wrappers
from ._capacity import Capacity, apply_capacity
from ._counters import Counters
from ._decoding import Inbox, TokenInbox, combine_tokens
from ._dispatch import Plan, combine, dispatch
from ._dispatcher import Dispatcher
from ._exchange import Communicator, Exchange, all_to_all
from ._gates import DEEPSEEK_V4, GEMMA4, KOLIBRI1, LONGCAT_FLASH, ZAYA1, Choices, choose
from ._held import expert_parameters
from ._hook import register_ep_implementation
from ._layer import MoE, SwiGLUExperts
from ._losses import balance_loss, z_loss
from ._placement import (
    Balance,
    Placement,
    balanced_placement,
    experts_to_move,
    placement_with,
    placement_without,
    rank_loads,
    rebalanced_placement,
)
from ._replicas import expert_loads, move_experts, sum_replicas
from ._routing import DEEPSEEK_V3, MIXTRAL, QWEN3_MOE, Gate, route
from ._saving import whole_state_dict
from ._shard import ExpertShard
from ._sparsemixer import sparsemixer
from ._swap import swap_moe_blocks
from ._work_signal import WorkSignal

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
    "Communicator",
    "Counters",
    "Dispatcher",
    "Exchange",
    "ExpertShard",
    "Gate",
    "Inbox",
    "MoE",
    "Placement",
    "Plan",
    "SwiGLUExperts",
    "TokenInbox",
    "WorkSignal",
    "all_to_all",
    "apply_capacity",
    "balance_loss",
    "balanced_placement",
    "choose",
    "combine",
    "combine_tokens",
    "dispatch",
    "expert_loads",
    "expert_parameters",
    "experts_to_move",
    "move_experts",
    "placement_with",
    "placement_without",
    "rank_loads",
    "rebalanced_placement",
    "register_ep_implementation",
    "route",
    "sparsemixer",
    "sum_replicas",
    "swap_moe_blocks",
    "whole_state_dict",
    "z_loss",
]

_wrappers.install()
_optimizers.install()
_transformers_saving.install()
register_ep_implementation()
