"""How many choices each expert has, and the bias that evens them out."""

import torch
from torch import Tensor

from ..ops.library import operator
from ..ops.place import packed, require_matrix, require_tensor
from .calls import Ranks, as_ids, call, handle_of


@operator(
    "count_experts(Tensor ids, int experts, Tensor? ranks) -> Tensor",
    lambda ids, experts, ranks: ids.new_empty(experts),
)
def _count(ids: Tensor, experts: int, ranks: Tensor | None) -> Tensor:
    counts, unread = ids.new_empty(experts), ids.new_empty(ids.shape, dtype=torch.float32)
    call("count_experts", ranks, None, {"ids": ids, "weights": unread, "counts": counts})
    return counts


@operator(
    "updated_bias(Tensor bias, Tensor loads, float rate, Tensor? ranks) -> Tensor",
    lambda bias, *_: packed(bias),
)
def _updated(bias: Tensor, loads: Tensor, rate: float, ranks: Tensor | None) -> Tensor:
    updated = packed(bias)
    call("update_bias", ranks, rate, {"bias": updated, "loads": loads})
    return updated


def count_experts(ids: Tensor, experts: int, ranks: Ranks | None = None) -> Tensor:
    """Each expert's choices among `ids`, as int32. With `ranks` it is collective, and sums over them."""
    require_matrix("ids", ids)
    return _count(as_ids("ids", ids), experts, handle_of(ranks))


def update_bias(bias: Tensor, loads: Tensor, rate: float, ranks: Ranks | None = None) -> None:
    """DeepSeek-V3's balancing: adds `rate * sign(mean load - load)` to the float32 `bias`, in place.

    With `ranks` it is collective, and first sums their `loads`. Does not wait for a GPU.
    """
    require_tensor("bias", bias)
    with torch.no_grad():
        bias.copy_(_updated(bias.detach(), as_ids("loads", loads), rate, handle_of(ranks)))
