"""Keeps a compiled dispatcher that suits the tokens, and makes all ranks change it together."""

import contextlib
import functools
import itertools
import weakref
import zlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.dlpack import to_dlpack

from .counters import add_up
from .exchange import Links
from .groups import resolve
from .handles import handle_for, new_key
from .peers import peers_of
from .place import Place
from .placement import Layout, Placement

T = TypeVar("T")
TAGS = 2**32  # a tag is one word of a plan's first message
FIRST_ROOM = 64  # tokens: enough for decoding, at little memory

# Used as a set that keeps the order of construction, which is the same on all ranks.
live_engines: weakref.WeakKeyDictionary["Engine", None] = weakref.WeakKeyDictionary()


class Form(NamedTuple):
    """What a compiled dispatcher is built for, beside the number of tokens."""

    dtype: torch.dtype
    device: torch.device
    top_k: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.hidden} x {self.dtype} on {self.device.type} with {self.top_k} choices"


class Built(NamedTuple):
    place: Place
    native: Any


class Attempt(NamedTuple):
    """A call that makes a plan, as one rank wants it."""

    path: str
    form: Form
    tokens: int
    cause: str = ""  # why this rank's input is bad
    row_format: str = "none"
    widths: tuple[int, ...] = (0, 0, 0)  # of parts that the caller has coded
    may_rebuild: bool = True


class _Note(NamedTuple):
    """What a rank tells the others after a call has failed on all."""

    cause: str  # why it cannot try again
    form: str = ""
    tokens: int = 0
    unfit: bool = False
    layer: int = 0
    tag: int = 0


class Engine:
    """`options` has the fields of `Dispatcher`. `on_form` is a weak method, which hears of each new form."""

    def __init__(self, options: SimpleNamespace, on_form: weakref.WeakMethod) -> None:
        self.options = options
        self.group = resolve(options.group)
        self.rank: int = 0 if self.group is None else self.group.rank()
        self.size: int = 1 if self.group is None else self.group.size()
        self.room = FIRST_ROOM if options.max_tokens is None else options.max_tokens
        self.new_tag = itertools.count(1).__next__  # 0 is the tag of plans that give none
        self._on_form = on_form
        self._built: dict[Form, Built] = {}
        self._links: dict[torch.device, Links] = {}
        self._earlier_counters: list[dict[str, Any]] = []  # of compiled dispatchers that are gone
        self._may_have_failed = False
        self._use(Form(options.dtype, Place(options.device).device, options.top_k, options.hidden))
        self.layout = Layout(Placement.even(options.experts, self.size), self.rank, new_key(self))
        self.running_layout: Layout | None = None  # while experts with shadows run
        self._table = self.layout.placement  # the compiled dispatcher's, which may have a call's shadows
        live_engines[self] = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Engine":
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            "hmoe: a dispatcher belongs to its running ranks, and cannot be pickled. "
            "Save hmoe_torch.whole_state_dict(model) in place of the model."
        )

    @property
    def fails_late(self) -> bool:
        """Whether even ranks that are in different layers only learn so from a later call."""
        return self.options.sizing == "fixed" and self.form.device.type != "cpu"

    def links_on(self, device: torch.device) -> Links:
        """For the ranks' other business. The first call for a device is collective."""
        if device not in self._links:
            self._links[device] = Links(self.group, device, self.options.exchange)
        return self._links[device]

    def gather_objects(self, purpose: str, mine: T) -> list[T]:
        return self.links_on(torch.device("cpu")).gather_objects(purpose, mine)

    def set_placement(self, table: Placement) -> None:
        self._plan_by(table)
        if table != self.layout.placement:
            self.layout = Layout(table, self.rank, self.layout.engine_key)
        self._table = self.layout.placement

    def reserve_slots(self, slots: int) -> None:
        """Lets a table give a rank this many. Collective."""
        even = -(-self.options.experts // self.size)
        if slots > even + self.options.spare_slots:
            self.options.spare_slots = slots - even
            self._drop_all_built()
            self._use(self.form)
            self._plan_by(self._table)

    def _plan_by(self, table: Placement) -> None:
        self.built.native.set_placement(table)
        self._table = table

    def _drop_all_built(self) -> None:
        self._earlier_counters = [self.counters()]
        self._built.clear()

    def counters(self) -> dict[str, Any]:
        return add_up([*self._earlier_counters, *(each.native.counters() for each in self._built.values())])

    def synchronize(self) -> None:
        self._may_have_failed = False
        self.built.native.synchronize()

    def check(self) -> None:
        """Raises, once, what earlier work has met since its call returned. It does not wait for a GPU."""
        if self._may_have_failed:
            self._may_have_failed = False
            self.built.native.check()
            self._may_have_failed = True

    def start(self, channel: "Channel", attempt: Attempt, tag: int, call: Callable[[Built, int], T]) -> T:
        """Gives `call(built, tag)`, on a compiled dispatcher that suits every rank's tokens.

        A rank that needs another one refuses the call, which tells the others at no steady cost.
        """
        self.check()
        if (table := channel.table or self.layout.placement) is not self._table:
            self._plan_by(table)
        layer = (channel.tag + tag) % TAGS
        tag = channel.mix_into(layer)
        while True:
            unfit = not attempt.cause and not self._suits(attempt)
            try:
                if attempt.cause or unfit:
                    self._refuse(attempt)
                result = call(self.built, tag)
                break
            except ValueError as failure:
                note = _Note(attempt.cause, str(attempt.form), attempt.tokens, unfit, layer, tag)
                notes = self._confer(failure, note) if attempt.may_rebuild else []
                mending = any(each.unfit for each in notes)
                one_layer = all(not each.cause and each.layer == layer for each in notes)
                if not mending and not (one_layer and any(each.tag != tag for each in notes)):
                    raise
            if mending:
                self._rebuild(attempt, notes)
            else:
                channel.reconcile()
                tag = layer
        self._may_have_failed = self.options.sizing == "fixed" or self.form.device.type != "cpu"
        channel.agreed()
        return result

    def _suits(self, attempt: Attempt) -> bool:
        return attempt.form == self.form and (
            self.options.max_tokens is not None or attempt.tokens <= self.room
        )

    def _refuse(self, attempt: Attempt) -> None:
        """Raises, and makes the other ranks' step raise."""
        cause = attempt.cause.removeprefix("hmoe: ") or (
            f"there are {attempt.tokens} tokens of {attempt.form}, but the dispatcher is for {self.room} of "
            f"{self.form}, and this call cannot rebuild it."
        )
        self.built.native.refuse(attempt.path, cause, attempt.row_format, attempt.widths)

    def give_up(self, failure: ValueError) -> None:
        """After a failed combine of a shared batch, since a peer that refused its dispatch now asks why."""
        self._confer(failure, _Note("the dispatcher fits its tokens, so they are not those of this rank."))

    def _confer(self, failure: ValueError, note: _Note) -> list[_Note]:
        # Only the library's own errors have suspects, and only they reach every rank.
        with contextlib.suppress(TimeoutError, RuntimeError):  # the call's own error says more
            return self.gather_objects("a refused dispatch", note) if hasattr(failure, "suspects") else []
        return []

    def _rebuild(self, attempt: Attempt, notes: list[_Note]) -> None:
        for rank, note in enumerate(notes):
            if note.cause:
                raise ValueError(f"hmoe: on rank {rank} of {self.size}, {note.cause.removeprefix('hmoe: ')}")
        for rank, note in enumerate(notes):
            if note.form != notes[0].form:
                raise ValueError(
                    f"hmoe: ranks disagree on their tokens: {notes[0].form} on rank 0, {note.form} on rank "
                    f"{rank}."
                )
        room = self.room
        while self.options.max_tokens is None and room < max(note.tokens for note in notes):
            room *= 2  # so that a slowly growing batch rebuilds rarely
        if room != self.room or attempt.form.device != self.form.device:
            self._drop_all_built()
        self._use(attempt.form, room)
        self._plan_by(self._table)

    def _use(self, form: Form, room: int | None = None) -> None:
        """Those of other dtypes are kept, since a model and its copy may take turns."""
        room = self.room if room is None else room
        if form not in self._built:
            place = Place(form.device)
            options = SimpleNamespace(**vars(self.options) | form._asdict() | {"max_tokens": room})
            sample = to_dlpack(torch.empty(1, dtype=form.dtype, device=form.device))
            peers = peers_of(self.group, form.device, options.exchange.timeout)
            self._built[form] = Built(place, place.connect("Dispatcher", peers, options, sample))
        self.built, self.form, self.room = self._built[form], form, room
        if (follow := self._on_form()) is not None:
            follow(form)


class Channel:
    """One caller of a dispatcher, such as a layer. Ranks that call through different tags all raise.

    A subclass may add to the tag whatever else all ranks should agree on, which costs no message.
    """

    def __init__(self, engine: Engine, tag: int) -> None:
        self.engine, self.tag = engine, tag
        self.handle = handle_for(self, owns=False)
        self.table: Placement | None = None  # for its next plan, in place of the engine's
        self.agreed_shadows: object = None
        self._copies = 0

    def tag_of_a_copy(self) -> int:
        """It follows from the original's, so a copy made on one rank shifts no other layer's."""
        self._copies += 1
        return zlib.crc32(f"copy {self._copies} of {self.tag}".encode())

    def __deepcopy__(self, memo: dict[int, object]) -> "Channel":
        return Channel(self.engine, self.tag_of_a_copy())

    def links_on(self, device: torch.device) -> Links:
        return self.engine.links_on(device)

    def mix_into(self, tag: int) -> int:
        """The tag to send with the call that is about to start."""
        return tag

    def reconcile(self) -> None:
        """Runs on all ranks if they mixed in different things. Unless it raises, the call is made again."""

    def agreed(self) -> None:
        """Runs on all ranks once the call has made its plan."""


@functools.cache
def check_before_optimizer_steps() -> None:
    """From the first backward pass on, so that a failure which shows late never reaches the weights."""

    @torch.compiler.disable
    def check_all(*_: object) -> None:
        for engine in live_engines:
            engine.check()

    register_optimizer_step_pre_hook(check_all)
