"""hmoe for PyTorch: routing, dispatch, combine and all-to-all as autograd functions, a layer, and the
expert-parallel implementation "hmoe" for transformers."""

from . import _optimizers, _transformers_saving, _wrappers
from ._capacity import Capacity, apply_capacity
from ._dispatch import Plan, combine, dispatch
from ._dispatcher import Dispatcher
from ._exchange import Communicator, Exchange, all_to_all
from ._gates import DEEPSEEK_V4, GEMMA4, KOLIBRI1, LONGCAT_FLASH, ZAYA1, Choices, choose
from ._held import expert_parameters
from ._hook import register_ep_implementation
from ._layer import MoE, SwiGLUExperts
from ._losses import balance_loss, z_loss
from ._routing import DEEPSEEK_V3, MIXTRAL, QWEN3_MOE, Gate, route
from ._saving import whole_state_dict
from ._shard import ExpertShard
from ._sparsemixer import sparsemixer
from ._swap import swap_moe_blocks

__all__ = [
    "DEEPSEEK_V3",
    "DEEPSEEK_V4",
    "GEMMA4",
    "KOLIBRI1",
    "LONGCAT_FLASH",
    "MIXTRAL",
    "QWEN3_MOE",
    "ZAYA1",
    "Capacity",
    "Choices",
    "Communicator",
    "Dispatcher",
    "Exchange",
    "ExpertShard",
    "Gate",
    "MoE",
    "Plan",
    "SwiGLUExperts",
    "all_to_all",
    "apply_capacity",
    "balance_loss",
    "choose",
    "combine",
    "dispatch",
    "expert_parameters",
    "register_ep_implementation",
    "route",
    "sparsemixer",
    "swap_moe_blocks",
    "whole_state_dict",
    "z_loss",
]

_wrappers.install()
_optimizers.install()
_transformers_saving.install()
register_ep_implementation()
