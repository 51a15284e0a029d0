"""Gathers the ranks' experts into the state that the whole model would have on one rank."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..ops.engine import Engine
from .arguments import map_tensors
from .checks import channels_within
from .held import held_within
from .optimizers import split_parameters
from .split_tensor import SplitTensor


def split_engines(source: nn.Module | Optimizer) -> list[Engine]:
    """Those whose experts in `source` are on several ranks."""
    found = (
        held_within(source) if isinstance(source, nn.Module) else (h for *_, h in split_parameters(source))
    )
    return list(dict.fromkeys(held.engine for held in found if held.group and held.engine))


def whole_state_dict(source: nn.Module | Optimizer) -> dict[str, Any]:
    """A model's or an optimizer's `state_dict` with all ranks' experts, on the CPU. Collective.

    It loads on any number of ranks, and into the model without hmoe.
    """
    return gather(source, source.state_dict(), keep=True)


def gather(source: nn.Module | Optimizer, state: dict[str, Any], keep: bool) -> dict[str, Any]:
    """Checks the weights first. A rank that does not `keep` the result only takes part, and gets nothing."""
    for engine in split_engines(source):
        _require_all_ranks(engine)
    for channel in channels_within(source) if isinstance(source, nn.Module) else ():
        channel.reconcile()

    def whole(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, (DTensor, SplitTensor)):
            return tensor
        tensor = tensor.full_tensor()
        return tensor.cpu() if keep else None

    gathered = copy.copy(state)  # with its metadata
    gathered.update(map_tensors(whole, state))
    return gathered if keep else {}


def _require_all_ranks(engine: Engine) -> None:
    """This has hmoe's deadline, where PyTorch's gather would hang or take another call's data."""
    try:
        engine.gather_objects("saving", None)
    except (TimeoutError, ValueError, RuntimeError) as failure:
        raise type(failure)(
            "hmoe: saving gathers the experts from all ranks, so call it on every rank, not on rank 0 alone. "
            f"Nothing was written. The cause: {str(failure).removeprefix('hmoe: ')}"
        ) from failure
