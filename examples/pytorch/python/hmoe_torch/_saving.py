"""Gathers the ranks' experts into the state that the whole model would have on one rank."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ._dispatcher import TAGS, Dispatcher
from ._held import held_within
from ._optimizers import split_parameters

_SAVING_TAG = TAGS - 1  # layers count up from 1


def split_dispatchers(source: nn.Module | Optimizer) -> list[Dispatcher]:
    """Those whose experts in `source` are on several ranks."""
    found = (
        held_within(source) if isinstance(source, nn.Module) else (h for *_, h in split_parameters(source))
    )
    return list(dict.fromkeys(held.dispatcher for held in found if held.group and held.dispatcher))


def whole_state_dict(source: nn.Module | Optimizer) -> dict[str, Any]:
    """A model's or an optimizer's `state_dict` with all ranks' experts, on the CPU. Collective.

    It loads on any number of ranks, and into the model without hmoe.
    """
    return gather(source, source.state_dict(), keep=True)


def gather(source: nn.Module | Optimizer, state: dict[str, Any], keep: bool) -> dict[str, Any]:
    """A rank that does not `keep` the result only takes part, and gets an empty dict."""
    for dispatcher in split_dispatchers(source):
        _require_all_ranks(dispatcher)

    def whole(part: DTensor) -> torch.Tensor | None:
        tensor = part.full_tensor()
        return tensor.cpu() if keep else None

    gathered = tree_map_only(DTensor, whole, state)
    if hasattr(state, "_metadata"):
        gathered._metadata = state._metadata
    return gathered if keep else {}


def _require_all_ranks(dispatcher: Dispatcher) -> None:
    """An empty plan has hmoe's deadline and tag, where PyTorch's gather would hang or take another's data."""
    nothing = torch.empty(0, dispatcher.top_k, device=dispatcher.device)
    try:
        dispatcher.plan(nothing.int(), nothing, tag=_SAVING_TAG)
    except (TimeoutError, ValueError, RuntimeError) as failure:
        raise type(failure)(
            "hmoe: saving gathers the experts from all ranks, so call it on every rank, not on rank 0 alone. "
            f"Nothing was written. The cause: {str(failure).removeprefix('hmoe: ')}"
        ) from failure
