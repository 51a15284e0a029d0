"""One routing, agreed among the ranks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .engine import Built, Channel, Engine
from .handles import target_of
from .library import operator


@dataclass(eq=False)
class Made:
    """What a plan's handle names. The engine may replace its compiled dispatcher before the backward pass."""

    built: Built
    native: Any
    confers: Engine | None = None  # for a shared batch, whose dispatch a peer may have refused


def _table_like(plan: Tensor, which: str, size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.int32, device=device)


@operator(
    "plan_table(Tensor plan, str which, SymInt size, Device device) -> Tensor", _table_like, ordered=False
)
def _plan_table(plan: Tensor, which: str, size: int, device: torch.device) -> Tensor:
    native = target_of(plan).native
    if which != "row_slots":
        return torch.from_dlpack(getattr(native, which)()).clone()
    offsets, counts = torch.from_dlpack(native.offsets()), torch.from_dlpack(native.counts())
    rows = torch.arange(native.inbox_rows(), dtype=torch.int32, device=device)
    slots = torch.searchsorted(offsets[1:], rows, right=True, out_int32=True)
    ends = torch.cat([offsets[:-1] + counts, offsets[:1]])  # past the last slot, every row is padding
    return slots.masked_fill_(rows >= ends[slots], -1)


class Plan:
    """One routing, agreed among the ranks. Keep it as long as any CUDA graph that captured it."""

    def __init__(self, channel: Channel, handle: Tensor, path: str, weights: Tensor, inbox_rows: int) -> None:
        self.engine: Engine = channel.engine
        self.home = channel.engine.layout  # where the experts' weights are kept
        self.layout = self.home  # a layer adds this step's shadows
        self.handle = handle
        self.path = path
        self.weights = weights  # the routing's, through which their gradient flows
        self.inbox_rows = inbox_rows  # that a dispatch returns, padding included
        self._row_weights: Tensor | None = None

    @property
    def tokens(self) -> int:
        return self.weights.shape[0]

    @property
    def local_experts(self) -> list[int]:
        """The expert in each of this rank's slots: the dispatcher's, and then any shadows."""
        return list(self.layout.experts)

    @property
    def offsets(self) -> Tensor:
        """Each local expert's first row, and then the end. int32, on the device."""
        return _plan_table(self.handle, "offsets", len(self.layout.experts) + 1, self.weights.device)

    @property
    def counts(self) -> Tensor:
        """Each local expert's rows, without padding. int32, on the device."""
        return _plan_table(self.handle, "counts", len(self.layout.experts), self.weights.device)

    @property
    def host_offsets(self) -> list[int]:
        """`offsets`, with no wait for the GPU. A GPU plan with fixed sizes has none."""
        return self.offsets.tolist() if self.is_traced else target_of(self.handle).native.host_offsets()

    @property
    def host_counts(self) -> list[int]:
        """`counts`, with no wait for the GPU. A GPU plan with fixed sizes has none."""
        return self.counts.tolist() if self.is_traced else target_of(self.handle).native.host_counts()

    @property
    def row_slots(self) -> Tensor:
        """Each row's index into `local_experts`, or -1 for padding. int32, on the device."""
        if self.path == "tokens":
            raise ValueError("hmoe: a row of dispatch_tokens has several slots; read them from its inbox.")
        return _plan_table(self.handle, "row_slots", self.inbox_rows, self.weights.device)

    @property
    def row_weights(self) -> Tensor:
        """Each row's weight in the routing, or 0 for padding. It has a gradient if the experts apply it."""
        if self._row_weights is None:
            raise ValueError("hmoe: the weights arrive with the rows, so dispatch first.")
        return self._row_weights

    def receive_weights(self, weights: Tensor) -> None:
        self._row_weights = weights

    @property
    def is_traced(self) -> bool:
        """Whether it stands for the plans of a graph, and so has no numbers."""
        return torch.compiler.is_compiling() or type(self.handle) is not Tensor
