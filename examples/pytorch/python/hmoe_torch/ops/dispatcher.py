"""The object through which a model's layers reach their experts."""

import weakref
from dataclasses import KW_ONLY, dataclass, fields
from types import SimpleNamespace
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from . import coded
from .counters import Counters
from .dispatch import Inbox, Routed, Sent, TokenInbox, begin_dispatch_routed, dispatch_routed, make_plan
from .engine import Channel, Engine, Form
from .exchange import Exchange
from .formats import CodedRows
from .pending import Pending
from .placement import Placement
from .plan import Plan

PATHS = ("automatic", "planned", "direct")


@dataclass(eq=False)
class Dispatcher:
    """Takes the fields of `hmoe::dispatcher_options`, which it reads once. Collective and blocking.

    It holds no weights, so layers can share it, and a deep copy of a model does. Without `max_tokens` it
    grows when any rank needs it to. Inside a layer, and in the calls that take tokens, it follows their dtype
    and device. Layers call `dispatch`. They plan first if `path` is "planned", or to train replicas.
    """

    _: KW_ONLY
    experts: int
    top_k: int
    hidden: int
    max_tokens: int | None = None
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    group: dist.ProcessGroup | None = None
    summation: Literal["by_node", "by_choice"] = "by_node"
    sizing: Literal["exact", "fixed"] = "exact"
    weighting: Literal["output", "input", "expert"] = "output"
    row_alignment: int = 1
    rows_per_expert: int = 0
    max_inbox_rows: int = 0
    max_row_bytes: int = 0
    inboxes: int = 3
    exchange: Exchange = Exchange()
    spare_slots: int = 0
    path: Literal["automatic", "planned", "direct"] = "automatic"

    def __post_init__(self) -> None:
        if self.max_tokens is None and self.sizing == "fixed":
            raise ValueError("hmoe: fixed sizes cannot grow; give max_tokens.")
        if self.path not in PATHS:
            raise ValueError(f"hmoe: path is {self.path!r}; it must be one of {', '.join(PATHS)}.")
        options = SimpleNamespace(**{field.name: getattr(self, field.name) for field in fields(self)})
        self.engine = Engine(options, weakref.WeakMethod(self._follow))
        self.channel = Channel(self.engine, 0)
        self.handle = self.channel.handle
        self.rank, self.size = self.engine.rank, self.engine.size

    @property
    def layer_path(self) -> str:
        """Without a plan, a token's bits pick among replicas, and a checkpoint may not repeat those."""
        trains_replicas = torch.is_grad_enabled() and self.engine.layout.has_replicas
        return (
            "planned"
            if self.path == "planned" or (self.path == "automatic" and trains_replicas)
            else "direct"
        )

    def _follow(self, form: Form) -> None:
        self.dtype, self.device, self.top_k, self.hidden = form

    def __deepcopy__(self, memo: dict[int, object]) -> "Dispatcher":
        return self

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts, in the order of their rows. Inside a layer's experts, its shadows too."""
        return list((self.engine.running_layout or self.engine.layout).experts)

    @property
    def nodes(self) -> list[int]:
        """The node of each rank, as it was given or discovered."""
        return self.engine.built.native.nodes()

    @property
    def placement(self) -> Placement:
        """The table that new plans use."""
        return self.engine.layout.placement

    def set_placement(self, table: Placement) -> None:
        """Later plans use this table. It moves no weights, which `place_experts` does too. Collective."""
        self.engine.set_placement(table)

    def counters(self) -> Counters:
        """Choices, rows, messages and waits on this rank. On a GPU it waits for the stream."""
        return Counters(**self.engine.counters())

    @property
    def why_no_windows(self) -> str:
        """Why ranks of a node use messages rather than each other's memory; empty if they do not."""
        return self.engine.built.native.why_no_windows()

    def synchronize(self) -> None:
        """Waits for the stream, with the deadline. Raises for a bad id or overflow met with fixed sizes."""
        self.engine.synchronize()

    def plan(self, ids: Tensor, weights: Tensor, live_tokens: Tensor | None = None, *, tag: int = 0) -> Plan:
        """Agrees on where each of the `[tokens, top_k]` choices goes; an id of -1 goes nowhere. Collective.

        `live_tokens`, one int32 on the device, makes the later tokens padding; it is read when the work runs.
        `tag` tells apart the layers that share the dispatcher: ranks that give different tags all raise.
        """
        return make_plan(Routed(self.channel, ids, weights, live_tokens, tag))

    def dispatch(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> Inbox:
        """`plan` and `dispatch` in one call. Collective, as is its backward pass.

        An overflow may show only in `combine`, which then raises on all ranks.
        """
        return dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "direct", tokens)

    def dispatch_tokens(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> TokenInbox:
        """As `dispatch`, but gives a row for each token, for `combine_tokens`. The experts weigh them."""
        return dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "tokens", tokens)

    def dispatch_shared(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> Inbox:
        """For ranks that all hold the same tokens and routing: each takes its own rows, and nothing is sent.

        `combine` gives every rank the whole output, and the backward pass, from the same gradient on all, the
        whole gradients. If a rank's input is bad, or differs from a peer's, every rank raises here or in
        `combine`.
        """
        return dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "shared", tokens)

    def begin_dispatch(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> Pending[Inbox]:
        """Begins `dispatch`. A split call cannot rebuild, so it needs `max_tokens` and the tokens' dtype."""
        return begin_dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "direct", tokens)

    def begin_dispatch_tokens(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> Pending[TokenInbox]:
        """Begins `dispatch_tokens`, as `begin_dispatch` does."""
        return begin_dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "tokens", tokens)

    def begin_dispatch_shared(
        self, ids: Tensor, weights: Tensor, tokens: Sent, live_tokens: Tensor | None = None, *, tag: int = 0
    ) -> Pending[Inbox]:
        """Begins `dispatch_shared`, as `begin_dispatch` does."""
        return begin_dispatch_routed(Routed(self.channel, ids, weights, live_tokens, tag), "shared", tokens)

    def decode(self, rows: CodedRows, dtype: torch.dtype | None = None) -> Tensor:
        """Each code times its scale, as `[rows, hidden]` of `dtype` or else of the dispatcher's. Local."""
        return coded.decode(self.channel, rows, self.hidden, dtype or self.dtype)

    def arrange_scales(self, rows: CodedRows, layout: coded.ScaleLayout) -> Tensor:
        """The rows' scales in the order that a matrix product reads. Local.

        "by_block" gives float32 `[blocks, rows]` and "packed_by_block" int32 `[blocks / 4, rows]`, with rows
        rounded up to 4. "tiled" gives a vector of the scales' dtype.
        """
        return coded.arrange_scales(self.channel, rows, layout)
