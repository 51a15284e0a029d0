"""Gives a recomputed loss the counts that it saw the first time, which later micro-batches have changed.

PyTorch does not say which call a recomputation repeats, so a call is known by the sum of its logits.
"""

from collections import defaultdict, deque

import torch
from torch import Tensor

from ..ops.private import global_name

REMEMBERED = 4096  # calls: more than the layers times the micro-batches that await their backward pass
TOLERANCE = 1e-3  # relative, for kernels that do not repeat their bits

_Calls = deque[tuple[Tensor, Tensor]]  # the likeliest to be repeated come first
_calls: defaultdict[tuple[torch.device, torch.Size], _Calls] = defaultdict(lambda: deque(maxlen=REMEMBERED))


def is_recomputing() -> bool:
    return (
        global_name("torch._C", "_current_graph_task_id", "telling a recomputation from a first call")() != -1
    )


def counts_as_first_seen(logits: Tensor, earlier_counts: Tensor) -> Tensor:
    """Gives a new tensor. Only a recomputation waits for a GPU."""
    calls = _calls[logits.device, earlier_counts.shape]
    key = logits.nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64)
    if not is_recomputing():
        calls.appendleft((key, earlier_counts.clone()))
        return earlier_counts.clone()
    distances = (torch.stack([*(each for each, _ in calls), key + torch.inf]) - key).abs()
    nearest = int(distances.argmin())
    if distances[nearest] > TOLERANCE * key:
        raise RuntimeError(
            "hmoe: balance_loss ran in a backward pass, on logits that no forward pass gave it, so its "
            "earlier_counts are unknown. Compute the loss outside the checkpointed function."
        )
    found = calls[nearest]
    del calls[nearest]
    calls.append(found)  # behind any other micro-batch with the same logits
    return found[1].clone()
