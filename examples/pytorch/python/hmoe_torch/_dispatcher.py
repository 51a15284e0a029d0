"""Agrees on plans, and keeps a compiled dispatcher that suits the tokens."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from . import _coded_calls
from ._counters import Counters, add_up
from ._decoding import Inbox, TokenInbox, keep
from ._dispatch import Plan, dispatch, dispatch_to_inbox
from ._exchange import Exchange
from ._formats import Coded, CodedRows, TokensToQuantize
from ._groups import gather_integers, gather_objects, resolve
from ._peers import peers_of
from ._place import Place, hidden_from_modes, require_matrix
from ._placement import Placement

TAGS = 2**32  # a tag is one word of a plan's first message
FIRST_ROOM = 64  # tokens: enough for decoding, at little memory
# With no more tokens than this on a rank, the trips of a plan cost more than the direct path's extra copy.
FEW_TOKENS = 128
PATHS = ("automatic", "planned", "direct")
TOKEN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A rank that needs another dispatcher refuses its plan with this, which tells the others at no steady cost.
_REBUILD = "the dispatcher must be rebuilt for these tokens."

# Used as a set that keeps the order of construction, which is the same on all ranks.
live_dispatchers: weakref.WeakKeyDictionary["Dispatcher", None] = weakref.WeakKeyDictionary()


_Call = Literal["plan", "direct", "tokens", "shared"]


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
    grows when any rank needs it to. Inside a layer, and in the calls that take tokens, it follows their dtype
    and device. `path` is the one that layers take; "automatic" is direct in evaluation mode, or with a small
    `max_tokens`.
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
    path: Literal["automatic", "planned", "direct"] = "automatic"
    _experts_weigh: ClassVar[bool] = False  # `hmoe::weighting::expert`, which only the hook uses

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
        self._path = _agreed_path(self._group, self.path, self.max_tokens, self.exchange.timeout)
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
        return self._start("plan", ids, weights, tag, live_tokens=live_tokens)[0]

    @torch.compiler.disable
    def dispatch(
        self,
        ids: Tensor,
        weights: Tensor,
        tokens: Tensor | Coded,
        live_tokens: Tensor | None = None,
        *,
        tag: int = 0,
    ) -> Inbox:
        """`plan` and `dispatch` in one trip, for a few tokens. Collective, as is its backward pass.

        Only its own rank knows of an overflow, so `combine` raises that, on all ranks.
        """
        plan, lent = self._start("direct", ids, weights, tag, live_tokens=live_tokens, tokens=tokens)
        return Inbox(plan, *keep(plan, tokens, lent))

    @torch.compiler.disable
    def dispatch_tokens(
        self,
        ids: Tensor,
        weights: Tensor,
        tokens: Tensor | Coded,
        live_tokens: Tensor | None = None,
        *,
        tag: int = 0,
    ) -> TokenInbox:
        """As `dispatch`, but gives a row for each token, for `combine_tokens`. The experts weigh them."""
        plan, lent = self._start("tokens", ids, weights, tag, live_tokens=live_tokens, tokens=tokens)
        rows, slots, arrived = lent
        rows, arrived = keep(plan, tokens, (rows, arrived))
        return TokenInbox(plan, rows, slots.clone() if slots.is_cuda else slots, arrived)

    @torch.compiler.disable
    def dispatch_shared(
        self,
        ids: Tensor,
        weights: Tensor,
        tokens: Tensor | Coded,
        live_tokens: Tensor | None = None,
        *,
        tag: int = 0,
    ) -> Inbox:
        """For ranks that all hold the same tokens and routing: each takes its own rows, and nothing is sent.

        `combine` gives every rank the whole output, and the backward pass, from the same gradient on all, the
        whole gradients. A bad argument raises on its own rank alone. Bad ids, an overflow, and routings or
        tags that differ raise in `combine`, on all ranks.
        """
        plan, lent = self._start("shared", ids, weights, tag, live_tokens=live_tokens, tokens=tokens)
        return Inbox(plan, *keep(plan, tokens, lent))

    @torch.compiler.disable
    def decode(self, rows: CodedRows, dtype: torch.dtype | None = None) -> Tensor:
        """Each code times its scale, as `[rows, hidden]` of `dtype` or else of the dispatcher's. Local."""
        return _coded_calls.decode(self._native, self._place, rows, self.hidden, dtype or self.dtype)

    @torch.compiler.disable
    def arrange_scales(self, rows: CodedRows, layout: _coded_calls.ScaleLayout) -> Tensor:
        """The rows' scales in the order that a matrix product reads. Local.

        "by_block" gives float32 `[blocks, rows]` and "packed_by_block" int32 `[blocks / 4, rows]`, with rows
        rounded up to 4. "tiled" gives a vector of the scales' dtype.
        """
        return _coded_calls.arrange_scales(self._native, self._place, rows, layout)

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
    def _dispatch_for_layer(
        self,
        ids: Tensor,
        weights: Tensor,
        tokens: Tensor | Coded,
        tag: int,
        *,
        training: bool,
        lends: bool = False,
    ) -> tuple[Plan, Sequence[Tensor]]:
        """Takes the path that all ranks do, so a rank's own number of tokens has no say.

        It gives the rows, and their weights if the experts apply those. With `lends`, only the current stream
        reads them, so with gradients off even a GPU's are not copied.
        """
        in_place = lends and not torch.is_grad_enabled()
        if self._path == "direct" or (self._path == "automatic" and not training):
            plan, lent = self._start("direct", ids, weights, tag, tokens=tokens)
        else:
            plan, _ = self._start("plan", ids, weights, tag, tokens=tokens)
            if not (in_place or self._experts_weigh):
                return plan, [dispatch(plan, tokens)]
            lent = dispatch_to_inbox(plan, tokens)
        return plan, lent if in_place else keep(plan, tokens, lent)

    def _start(
        self,
        call: _Call,
        ids: Tensor,
        weights: Tensor,
        tag: int,
        *,
        live_tokens: Tensor | None = None,
        tokens: Tensor | Coded | None = None,
        follows: bool = True,
    ) -> tuple[Plan, list[Tensor]]:
        """Gives the plan, and the tensors that came with it, which are hmoe's own memory.

        It checks the `tokens` that it is given, and `follows` their form or refuses another.
        """
        self._check()
        form, count, cause = self._form, 0, ""
        try:
            _check_routing(ids, weights, live_tokens, tag)
            count = ids.shape[0]
            if isinstance(tokens, Coded):
                form = _form_of_coded(tokens, ids, form)
            elif call != "plan" or tokens is not None:
                form = _form_of(tokens, ids)
            if not follows and form != self._form:
                raise ValueError(f"hmoe: the tokens are {form}, but the dispatcher is for {self._form}.")
            weights = weights.float()
        except ValueError as failure:
            cause = str(failure)
        while True:
            try:
                return self._start_or_refuse(call, cause, form, (ids, weights, live_tokens, tokens), tag)
            except ValueError as refusal:
                # Every rank gets the same text, so all take the same branch.
                if not str(refusal).endswith(_REBUILD):
                    raise
            with hidden_from_modes():
                self._rebuild(form, count)

    def _start_or_refuse(
        self, call: _Call, cause: str, form: _Form, inputs: tuple[Any, ...], tag: int
    ) -> tuple[Plan, list[Tensor]]:
        ids, weights, live_tokens, tokens = inputs
        coded = call != "plan" and isinstance(tokens, Coded)
        if not cause and (form != self._form or (self._grows and ids.shape[0] > self._room)):
            cause = _REBUILD
        if not cause:
            view = self._place.view
            count = None if live_tokens is None else live_tokens.view(1)
            try:
                views = [view("ids", ids), view("weights", weights), view("live_tokens", count)]
                if coded:
                    views += _coded_calls.views_of(tokens, self._place)
                elif call != "plan":
                    views.append(view("tokens", tokens))
            except ValueError as failure:
                cause = str(failure)
        if cause and coded and call != "shared":
            _coded_calls.refuse(self._native, call, tokens, cause.removeprefix("hmoe: "))
        if cause:
            self._refuse(call, cause)
        if call == "plan":
            made, lent = self._native.plan(*views, tag), []
        elif coded:
            made, lent = self._native.start_coded(call, *views, tag)
        else:
            made, lent = getattr(self._native, f"dispatch_{call}")(*views, tag)
        self._may_have_failed = self.sizing == "fixed" or form.device.type != "cpu"
        if coded:
            return Plan(self, made, weights), _coded_calls.arrivals(self._native, self._place, tokens, lent)
        return Plan(self, made, weights), [torch.from_dlpack(each) for each in lent]

    def _refuse(self, call: _Call, cause: str) -> None:
        """Raises, and makes the other ranks' call raise, unless that is a shared one, which hears nothing."""
        if call == "shared" and cause != _REBUILD:
            raise ValueError(cause)
        name = {"direct": "refuse_dispatch", "tokens": "refuse_dispatch_tokens"}.get(call, "refuse_plan")
        getattr(self._native, name)(cause.removeprefix("hmoe: "))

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
            options.experts_weigh = self._experts_weigh
            sample = place.view("dtype", torch.empty(1, dtype=form.dtype, device=form.device))
            peers = peers_of(self._group, form.device, options.exchange.timeout)
            self._built[form] = place, place.connect("Dispatcher", peers, options, sample)
        self._place, self._native = self._built[form]
        self._form, self._room = form, room
        self.dtype, self.device, self.top_k, self.hidden = form


def _agreed_path(group: dist.ProcessGroup | None, path: str, max_tokens: int | None, timeout: float) -> str:
    """Collective. It stays "automatic" if the layers' mode is to decide."""
    given = gather_integers(group, PATHS.index(path) if path in PATHS else len(PATHS), timeout)
    if path not in PATHS:
        raise ValueError(f"hmoe: path is {path!r}; it must be one of {', '.join(PATHS)}.")
    paths = [(*PATHS, "an unknown one")[index] for index in given]
    for rank, theirs in enumerate(paths):
        if theirs != paths[0]:
            raise ValueError(f"hmoe: ranks disagree on path: {paths[0]} on rank 0, {theirs} on rank {rank}.")
    few = max_tokens is not None and max_tokens <= FEW_TOKENS
    return "direct" if path == "automatic" and few else path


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


def _form_of_coded(sent: Coded, ids: Tensor, present: _Form) -> _Form:
    """Codes do not say what they were made from, so the dispatcher keeps its dtype and width for them."""
    _coded_calls.check_sent(sent)
    if isinstance(sent, TokensToQuantize):
        return _form_of(sent.tokens, ids)
    return present._replace(device=sent.codes.device, top_k=ids.shape[1])


def _form_of(tokens: Tensor | None, ids: Tensor) -> _Form:
    if not isinstance(tokens, Tensor):
        raise ValueError(f"hmoe: tokens is a {type(tokens).__name__}; it must be a tensor.")
    require_matrix("tokens", tokens)
    if tokens.dtype not in TOKEN_DTYPES:
        raise ValueError(f"hmoe: tokens are {tokens.dtype}; they must be float32, bfloat16 or float16.")
    if tokens.shape[0] != ids.shape[0]:
        raise ValueError(f"hmoe: there are {len(tokens)} tokens, but ids has {len(ids)} rows.")
    return _Form(tokens.dtype, tokens.device, ids.shape[1], tokens.shape[1])
