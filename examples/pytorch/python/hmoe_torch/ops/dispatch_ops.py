"""The operators that make plans and send tokens to their experts, and those of their backward pass."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .engine import Attempt, Built, Channel, Form, check_before_optimizer_steps
from .formats import PARTS, part_widths
from .handles import fake_handle, handle_for, target_of
from .library import only, operator
from .pending import Begun
from .place import Tensors, packed
from .plan import Made


class Send(NamedTuple):
    """The arguments of `hmoe::dispatch`."""

    source: Tensor  # the handle of a plan on the planned path, and otherwise that of a channel
    path: str
    ids: Tensor | None
    weights: Tensor
    live_tokens: Tensor | None
    rows: Tensor  # tokens, or the bytes of codes
    scales: Tensor | None
    row_scales: Tensor | None
    coding: Literal["plain", "coded", "quantize", "quantize_and_decode"]
    row_format: str
    largest_magnitude: float
    weighting: str
    tag: int
    inbox_rows: int  # for the fake kernel, on the planned path
    lends: bool  # whether the rows may stay in the inbox, and a split call may read its inputs in place
    may_rebuild: bool
    begun: Tensor | None = None  # from `hmoe::begin_dispatch`, whose call this one then only ends

    def tensors(self) -> Tensors:
        sent: Tensors = {"tokens": self.rows}
        if self.coding == "coded":
            sent = dict(zip(PARTS, (self.rows, self.scales, self.row_scales), strict=True))
        if self.path == "planned":
            return sent
        return sent | {"ids": self.ids, "weights": self.weights, "live_tokens": self.live_tokens}

    def arrives_coded(self) -> bool:
        return self.coding in ("coded", "quantize")

    def widths(self) -> tuple[int, ...]:
        """Of the three parts that arrive as codes."""
        if self.coding != "coded":
            return part_widths(self.row_format, self.rows.shape[1])
        return tuple(
            0 if part is None else part.shape[1] for part in (self.rows, self.scales, self.row_scales)
        )


_SEND = (
    "Tensor source, str path, Tensor? ids, Tensor weights, Tensor? live_tokens, Tensor rows, Tensor? scales, "
    "Tensor? row_scales, str coding, str row_format, float largest_magnitude, str weighting, int tag, "
    "SymInt inbox_rows, bool lends, bool may_rebuild, Tensor? begun"
)
_CODED = torch.uint8, torch.uint8, torch.float32  # as the parts of coded rows cross
_WEIGHTS, _ROWS = Send._fields.index("weights"), Send._fields.index("rows")


def _form_of(channel: Channel, ids: Tensor, tokens: Tensor | None) -> Form:
    if tokens is None:
        return channel.engine.form
    return Form(tokens.dtype, tokens.device, ids.shape[1], tokens.shape[1])


def _stray(device: torch.device, tensors: Tensors) -> str:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            return f"hmoe: {name} is on {tensor.device}, but the call runs on {device}."
    return ""


# Operators whose sizes depend on the routing return a list: Inductor cannot order one that returns a tuple.


def _plan_like(channel: Tensor, ids: Tensor, *_: object) -> list[Tensor]:
    return [fake_handle(), ids.new_empty(torch.library.get_ctx().new_dynamic_size(), 0)]


@operator(
    "plan(Tensor channel, Tensor ids, Tensor weights, Tensor? live_tokens, Tensor? tokens, int tag)"
    " -> Tensor[]",
    _plan_like,
)
def plan(
    channel: Tensor, ids: Tensor, weights: Tensor, live_tokens: Tensor | None, tokens: Tensor | None, tag: int
) -> list[Tensor]:
    """Gives the handle, and an empty matrix with the inbox's rows. The dispatcher follows any `tokens`."""
    caller: Channel = target_of(channel)
    form, tensors = (
        _form_of(caller, ids, tokens),
        {"ids": ids, "weights": weights, "live_tokens": live_tokens},
    )
    attempt = Attempt("planned", form, len(ids), _stray(form.device, tensors))
    made = caller.engine.start(
        caller,
        attempt,
        tag,
        lambda built, tag: Made(built, built.place.call(built.native.plan, tensors, tag)),
    )
    return [handle_for(made, owns=True), ids.new_empty(made.native.inbox_rows(), 0)]


plan.register_autograd(
    lambda ctx, *_: (None,) * 6,
    setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(*output),
)


def _send(send: Send, split: bool) -> tuple[Built, Any]:
    tensors = send.tensors()

    def call(built: Built, tag: int, made: object = None) -> tuple[Built, Any]:
        settings = send.path, made, send.row_format, send.largest_magnitude, tag
        usable = built.place.usable(tensors)
        if not split:
            return built, built.place.call_with(built.native.dispatch, usable, *settings)
        if not send.lends:  # a compiler may reuse an input's memory as soon as the operator returns
            usable = {name: packed(tensor) for name, tensor in usable.items()}
        return built, Begun(
            built.place.call_with(built.native.begin_dispatch, usable, *settings), built, usable
        )

    source = target_of(send.source)
    if send.path == "planned":
        return call(source.built, 0, source.native)
    assert send.ids is not None
    if send.coding == "coded":  # codes do not say what they were made from
        form = source.engine.form._replace(device=send.rows.device, top_k=send.ids.shape[1])
    else:
        form = _form_of(source, send.ids, send.rows)
    widths = send.widths() if send.row_format == "none" and send.coding == "coded" else (0, 0, 0)
    cause = _stray(form.device, tensors)
    attempt = Attempt(send.path, form, len(send.ids), cause, send.row_format, widths, send.may_rebuild)
    return source.engine.start(source, attempt, send.tag, call)


@operator(f"begin_dispatch({_SEND}) -> Tensor", lambda *_: fake_handle())
def begin_dispatch(*arguments: Any) -> Tensor:
    return handle_for(_send(Send(*arguments), split=True)[1], owns=True)


begin_dispatch.register_autograd(
    lambda ctx, _: (None,) * len(Send._fields),
    setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(output),
)


def _arrival_like(*arguments: Any) -> list[Tensor]:
    send = Send(*arguments)
    count = send.inbox_rows if send.path == "planned" else torch.library.get_ctx().new_dynamic_size()
    new, choices = send.rows.new_empty, (count, send.weights.shape[1])
    arrival = [new(choices if send.path == "tokens" else (count,), dtype=torch.float32)]
    if send.arrives_coded():
        arrival += [
            new(count, width, dtype=dtype) for width, dtype in zip(send.widths(), _CODED, strict=True)
        ]
    else:
        arrival.append(new(count, send.rows.shape[1]))
    if send.path == "tokens":
        arrival.append(new(choices, dtype=torch.int32))
    return arrival if send.path == "planned" else [*arrival, fake_handle()]


@operator(f"dispatch({_SEND}) -> Tensor[]", _arrival_like)
def dispatch(*arguments: Any) -> list[Tensor]:
    """Gives weights and rows; and then, where there are any, two kinds of scales, slots and a new plan."""
    send = Send(*arguments)
    begun = None if send.begun is None else target_of(send.begun)
    # A recomputation may find its split call over, and then makes the whole call.
    built, lent = _send(send, split=False) if not (begun and begun.native) else (begun.built, begun.end())
    made, rows, weights, slots = lent
    # Copies, since a view would hold the inbox.
    arrival = [packed(torch.from_dlpack(weights)), *_arrived_rows(send, built, rows)]
    if slots is not None:
        arrival.append(packed(torch.from_dlpack(slots)))
    if send.path == "planned":
        return arrival
    confers = target_of(send.source).engine if send.path == "shared" and send.may_rebuild else None
    return [*arrival, handle_for(Made(built, made, confers), owns=True)]


def _arrived_rows(send: Send, built: Built, lent: Any) -> list[Tensor]:
    if send.coding == "plain":
        rows = torch.from_dlpack(lent)
        return [rows if send.lends else packed(rows)]
    parts: list[Any] = [
        None if p is None else torch.from_dlpack(p).view(t) for p, t in zip(lent, _CODED, strict=True)
    ]
    count = len(parts[0])
    if send.coding == "quantize_and_decode":
        rows = send.rows.new_empty(count, send.rows.shape[1])
        built.place.call(
            built.native.decode, dict(zip(PARTS, parts, strict=True)) | {"output": rows}, send.row_format
        )
        return [rows]
    return [
        send.rows.new_empty(count, 0, dtype=dtype) if part is None else part if send.lends else packed(part)
        for part, dtype in zip(parts, _CODED, strict=True)
    ]


@operator(
    "dispatch_backward(Tensor plan, Tensor gradient, SymInt tokens) -> Tensor",
    lambda plan, gradient, tokens: gradient.new_empty(tokens, gradient.shape[1]),
)
def dispatch_backward(plan: Tensor, gradient: Tensor, tokens: int) -> Tensor:
    check_before_optimizer_steps()
    made: Made = target_of(plan)
    of_tokens = gradient.new_empty(tokens, gradient.shape[1])
    place, native = made.built
    place.call(native.dispatch_backward, {"gradient": gradient, "tokens_gradient": of_tokens}, made.native)
    return of_tokens


@operator(
    "weights_backward(Tensor plan, Tensor gradient, Tensor? tokens, SymInt[] shape) -> Tensor",
    lambda plan, gradient, tokens, shape: gradient.new_empty(shape, dtype=torch.float32),
)
def weights_backward(plan: Tensor, gradient: Tensor, tokens: Tensor | None, shape: list[int]) -> Tensor:
    """`gradient` is that of the weights that arrived, or with `tokens`, that of rows which were weighted."""
    made: Made = target_of(plan)
    of_weights = gradient.new_empty(shape, dtype=torch.float32)
    place, native = made.built
    tensors = {"gradient": gradient, "tokens": tokens, "weights_gradient": of_weights}
    place.call(native.weights_backward, tensors, made.native)
    return of_weights


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    send = Send(*inputs)
    weights, rows, *constants = output
    weighting = "expert" if send.path == "tokens" else send.weighting
    # An attribute, since a checkpoint or an offloading hook would part a saved handle from its plan.
    ctx.plan, ctx.shape = send.source if send.path == "planned" else output[-1], send.weights.shape
    ctx.returns_rows = send.rows.requires_grad and not send.arrives_coded()
    ctx.weighting = weighting if send.weights.requires_grad else "output"
    if ctx.weighting == "input":
        ctx.save_for_backward(send.rows)
    constants += [] if ctx.returns_rows or ctx.weighting == "input" else [rows]
    constants += [] if ctx.weighting == "expert" else [weights]
    ctx.mark_non_differentiable(*constants)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    """One formula for both gradients, so that every rank sends them, and in the same order."""
    of_arrived, of_rows, *_ = gradients
    found = {}
    if ctx.returns_rows:
        found[_ROWS] = dispatch_backward(ctx.plan, of_rows, ctx.shape[0])
    if ctx.weighting == "input":
        found[_WEIGHTS] = weights_backward(ctx.plan, of_rows, ctx.saved_tensors[0], ctx.shape)
    elif ctx.weighting == "expert":
        found[_WEIGHTS] = weights_backward(ctx.plan, of_arrived, None, ctx.shape)
    return only(len(Send._fields), found)


dispatch.register_autograd(_differentiate, setup_context=_remember)
