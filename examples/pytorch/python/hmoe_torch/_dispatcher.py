"""Agrees on plans, and keeps a compiled dispatcher that suits the tokens."""

import itertools
import weakref
from dataclasses import KW_ONLY, dataclass, fields
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ._counters import Counters, add_up
from ._dispatch import Plan
from ._exchange import Exchange
from ._groups import gather_objects, resolve
from ._peers import peers_of
from ._place import Place, hidden_from_modes, require_matrix
from ._placement import Placement

TAGS = 2**32  # a tag is one word of a plan's first message
FIRST_ROOM = 64  # tokens: enough for decoding, at little memory
TOKEN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A rank that needs another dispatcher refuses its plan with this, which tells the others at no steady cost.
_REBUILD = "the dispatcher must be rebuilt for these tokens."

# Used as a set that keeps the order of construction, which is the same on all ranks.
live_dispatchers: weakref.WeakKeyDictionary["Dispatcher", None] = weakref.WeakKeyDictionary()


class _Form(NamedTuple):
    """What a compiled dispatcher is built for, beside the number of tokens."""

    dtype: torch.dtype
    device: torch.device
    top_k: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.hidden} x {self.dtype} on {self.device.type} with {self.top_k} choices"


@dataclass(eq=False)
class Dispatcher:
    """Takes the fields of `hmoe::dispatcher_options`, which it reads once. Collective and blocking.

    It holds no weights, so layers can share it, and a deep copy of a model does. Without `max_tokens` it
    grows when any rank needs it to. Inside a layer it follows the tokens' dtype and device.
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
    row_alignment: int = 1
    rows_per_expert: int = 0
    max_inbox_rows: int = 0
    max_row_bytes: int = 0
    inboxes: int = 3
    exchange: Exchange = Exchange()
    spare_slots: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens is None and self.sizing == "fixed":
            raise ValueError("hmoe: fixed sizes cannot grow; give max_tokens.")
        self._options = {field.name: getattr(self, field.name) for field in fields(self)}
        self._group = resolve(self.group)
        self._grows = self.max_tokens is None
        self._room = FIRST_ROOM if self.max_tokens is None else self.max_tokens
        self._built: dict[_Form, tuple[Place, Any]] = {}
        self._layer_tags = itertools.count(1)  # 0 is the tag of plans that give none
        self._may_have_failed = False
        self._placement: Placement | None = None  # the even one
        self._earlier_counters: list[dict[str, Any]] = []  # of compiled dispatchers that are gone
        self._use(_Form(self.dtype, Place(self.device).device, self.top_k, self.hidden))
        self._local_experts: list[int] = self._native.local_experts()
        live_dispatchers[self] = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Dispatcher":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "hmoe: a dispatcher belongs to its running ranks, and cannot be pickled. "
            "Save hmoe_torch.whole_state_dict(model) in place of the model."
        )

    @property
    def local_experts(self) -> list[int]:
        """The experts that this rank holds, in the order of their rows."""
        return list(self._local_experts)

    @property
    def nodes(self) -> list[int]:
        """The node of each rank, as it was given or discovered."""
        return self._native.nodes()

    @property
    def placement(self) -> Placement:
        """The table that new plans use."""
        return self._placement or Placement.even(self.experts, len(self.nodes))

    def set_placement(self, table: Placement) -> None:
        """Later plans use this table, and `local_experts` follows it. It moves no weights. Collective."""
        self._native.set_placement(table)
        self._placement = None if table == Placement.even(self.experts, len(self.nodes)) else table
        self._local_experts = self._native.local_experts()

    def counters(self) -> Counters:
        """Choices, rows, messages and waits on this rank. On a GPU it waits for the stream."""
        return Counters(**self._all_counters())

    def _all_counters(self) -> dict[str, Any]:
        return add_up([*self._earlier_counters, *(native.counters() for _, native in self._built.values())])

    @property
    def why_no_windows(self) -> str:
        """Why ranks of a node use messages rather than each other's memory; empty if they do not."""
        return self._native.why_no_windows()

    @torch.compiler.disable
    def plan(self, ids: Tensor, weights: Tensor, live_tokens: Tensor | None = None, *, tag: int = 0) -> Plan:
        """Agrees on where each of the `[tokens, top_k]` choices goes; an id of -1 goes nowhere. Collective.

        `live_tokens`, one int32 on the device, makes the later tokens padding; it is read when the work runs.
        `tag` tells apart the layers that share the dispatcher: ranks that give different tags all raise.
        """
        return self._plan(ids, weights, tag, live_tokens=live_tokens)

    def synchronize(self) -> None:
        """Waits for the stream, with the deadline. Raises for a bad id or overflow met with fixed sizes."""
        self._may_have_failed = False
        self._native.synchronize()

    def _new_tag(self) -> int:
        return next(self._layer_tags)

    def _check(self) -> None:
        """Raises, once, what earlier work has met since its call returned. It does not wait for a GPU."""
        if self._may_have_failed:
            self._may_have_failed = False
            self._native.check()
            self._may_have_failed = True

    @torch.compiler.disable
    def _plan(
        self,
        ids: Tensor,
        weights: Tensor,
        tag: int,
        *,
        live_tokens: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Plan:
        """A layer gives its `tokens`, which the dispatcher then checks and follows."""
        self._check()
        form, count, cause = self._form, 0, ""
        try:
            _check_routing(ids, weights, live_tokens, tag)
            form, count = self._form if tokens is None else _form_of(tokens, ids), len(ids)
            weights = weights.float()
        except ValueError as failure:
            cause = str(failure)
        while True:
            try:
                return self._plan_or_refuse(cause, form, ids, weights, live_tokens, tag)
            except ValueError as refusal:
                # Every rank gets the same text, so all take the same branch.
                if not str(refusal).endswith(_REBUILD):
                    raise
            with hidden_from_modes():
                self._rebuild(form, count)

    def _plan_or_refuse(
        self, cause: str, form: _Form, ids: Tensor, weights: Tensor, live_tokens: Tensor | None, tag: int
    ) -> Plan:
        if not cause and (form != self._form or (self._grows and len(ids) > self._room)):
            cause = _REBUILD
        if not cause:
            view = self._place.view
            count = None if live_tokens is None else live_tokens.view(1)
            try:
                views = view("ids", ids), view("weights", weights), view("live_tokens", count)
            except ValueError as failure:
                cause = str(failure)
        if cause:
            self._native.refuse_plan(cause.removeprefix("hmoe: "))
        plan = Plan(self, self._native.plan(*views, tag), weights)
        self._may_have_failed = self.sizing == "fixed" or form.device.type != "cpu"
        return plan

    def _rebuild(self, form: _Form, tokens: int) -> None:
        needs = gather_objects(self._group, (str(form), tokens))
        for rank, (theirs, _) in enumerate(needs):
            if theirs != needs[0][0]:
                raise ValueError(
                    f"hmoe: ranks disagree on their tokens: {needs[0][0]} on rank 0, {theirs} on rank {rank}."
                )
        most = max(count for _, count in needs)
        room = self._room
        while self._grows and room < most:
            room *= 2  # so that a slowly growing batch rebuilds rarely
        if room != self._room or form.device != self._form.device:
            self._earlier_counters = [self._all_counters()]
            self._built.clear()
        self._use(form, room)
        self._native.set_placement(self.placement)

    def _use(self, form: _Form, room: int | None = None) -> None:
        """Those of other dtypes are kept, since a model and its copy may take turns."""
        room = self._room if room is None else room
        if form not in self._built:
            place = Place(form.device)
            options = SimpleNamespace(**self._options | form._asdict() | {"max_tokens": room})
            sample = place.view("dtype", torch.empty(1, dtype=form.dtype, device=form.device))
            peers = peers_of(self._group, form.device, options.exchange.timeout)
            self._built[form] = place, place.connect("Dispatcher", peers, options, sample)
        self._place, self._native = self._built[form]
        self._form, self._room = form, room
        self.dtype, self.device, self.top_k, self.hidden = form


def _check_routing(ids: Tensor, weights: Tensor, live_tokens: Tensor | None, tag: int) -> None:
    for name, given in (("ids", ids), ("weights", weights)):
        if not isinstance(given, Tensor):
            raise ValueError(f"hmoe: {name} is a {type(given).__name__}; it must be a tensor.")
        require_matrix(name, given)
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"hmoe: ids has the wrong dtype, {ids.dtype}; it must be int32 or int64.")
    if live_tokens is not None and not (
        isinstance(live_tokens, Tensor) and live_tokens.dtype == torch.int32 and live_tokens.numel() == 1
    ):
        raise ValueError(f"hmoe: live_tokens is {live_tokens!r}; it must be a tensor of one int32.")
    if not (isinstance(tag, int) and 0 <= tag < TAGS):
        raise ValueError(f"hmoe: tag is {tag!r}; it must be an integer from 0 to {TAGS - 1}.")


def _form_of(tokens: Tensor, ids: Tensor) -> _Form:
    require_matrix("tokens", tokens)
    if tokens.dtype not in TOKEN_DTYPES:
        raise ValueError(f"hmoe: tokens are {tokens.dtype}; they must be float32, bfloat16 or float16.")
    if len(tokens) != len(ids):
        raise ValueError(f"hmoe: there are {len(tokens)} tokens, but ids has {len(ids)} rows.")
    return _Form(tokens.dtype, tokens.device, ids.shape[1], tokens.shape[1])
