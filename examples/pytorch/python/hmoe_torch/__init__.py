"""hmoe for PyTorch: routing, dispatch, combine and all-to-all as autograd functions, a layer, and the
expert-parallel implementation "hmoe" for transformers."""

from . import _optimizers, _transformers_saving, _wrappers
from ._decoding import Inbox, TokenInbox, combine_tokens
from ._dispatch import Plan, combine, dispatch
from ._dispatcher import Dispatcher
from ._exchange import Communicator, Exchange, all_to_all
from ._held import expert_parameters
from ._hook import register_ep_implementation
from ._layer import MoE, SwiGLUExperts
from ._routing import DEEPSEEK_V3, MIXTRAL, QWEN3_MOE, Gate, route
from ._saving import whole_state_dict
from ._shard import ExpertShard
from ._swap import swap_moe_blocks

__all__ = [
    "DEEPSEEK_V3",
    "MIXTRAL",
    "QWEN3_MOE",
    "Communicator",
    "Dispatcher",
    "Exchange",
    "ExpertShard",
    "Gate",
    "Inbox",
    "MoE",
    "Plan",
    "SwiGLUExperts",
    "TokenInbox",
    "all_to_all",
    "combine",
    "combine_tokens",
    "dispatch",
    "expert_parameters",
    "register_ep_implementation",
    "route",
    "swap_moe_blocks",
    "whole_state_dict",
]

_wrappers.install()
_optimizers.install()
_transformers_saving.install()
register_ep_implementation()
