"""Checks a dispatch's arguments, and turns them into those of its operator and back."""

from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from . import dispatch_ops
from .dispatch_ops import Send
from .engine import TAGS, Attempt, Channel
from .formats import DTYPES, Coded, CodedRows, TokensToQuantize, bytes_of, check_coded, is_format
from .library import is_plain_inference
from .pending import Pending
from .place import require_matrix, require_tensor
from .plan import Plan

TOKEN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Sent: TypeAlias = Tensor | Coded


class Inbox(NamedTuple):
    """A row for each choice of this rank's experts, as from `dispatch`."""

    plan: Plan
    rows: Tensor | Any  # or `CodedRows`, as from `dispatch`


class TokenInbox(NamedTuple):
    """A row for each token that chose an expert of this rank, by source rank and then token."""

    plan: Plan
    rows: Tensor | Any  # or `CodedRows`, as from `dispatch`
    slots: Tensor  # [rows, top_k] int32: an index into `local_experts`, or -1 for a choice held elsewhere
    weights: Tensor  # [rows, top_k] float32, and 0 where `slots` has -1


class Routed(NamedTuple):
    """A routing, and the caller that gives it."""

    channel: Channel
    ids: Tensor
    weights: Tensor
    live_tokens: Tensor | None = None
    tag: int = 0


def dispatch(plan: Plan, tokens: Sent) -> Tensor | Any:
    """Sends `[tokens, hidden]` to the experts. Collective, as is its backward pass.

    Returns this rank's rows, ordered by expert, then source rank, then token. On the CPU with gradients off
    they lie in one of the dispatcher's inboxes, which is in use until the tensor is gone. `tokens` may also
    be `CodedRows` or `quantize(...)`, and then `CodedRows` arrive, unless `quantize` asks to decode them.
    """
    return _end(_by_plan(plan, tokens), plan, tokens).rows


def begin_dispatch(plan: Plan, tokens: Sent) -> Pending[Any]:
    """Begins `dispatch`. Its backward pass is the blocking one."""
    send = _begin(_by_plan(plan, tokens))
    return Pending(lambda: _end(send, plan, tokens).rows)


def make_plan(routed: Routed, sent: Sent | None = None) -> Plan:
    """The dispatcher follows the form of what will be `sent`."""
    channel, ids, weights, live_tokens, tag = _checked(routed, "planned", sent)
    tokens = sent.tokens if isinstance(sent, TokensToQuantize) else sent
    like = tokens.detach() if isinstance(tokens, Tensor) else None
    handle, extent = dispatch_ops.plan(channel.handle, ids, weights.detach(), live_tokens, like, tag)
    return Plan(channel, handle, "planned", weights, extent.shape[0])


def dispatch_routed(
    routed: Routed, path: str, sent: Sent, *, one_stream: bool = False, may_rebuild: bool = True
) -> Any:
    """Gives an inbox. With `one_stream`, no other stream reads it, so even a GPU's rows may stay in place."""
    if path == "planned":
        plan = make_plan(routed, sent)
        return _end(_by_plan(plan, sent, one_stream), plan, sent)
    return _end(_by_routing(routed, path, sent, one_stream, may_rebuild), routed.channel, sent)


def begin_dispatch_routed(routed: Routed, path: str, sent: Sent) -> Pending[Any]:
    if routed.channel.engine.options.max_tokens is None:
        raise ValueError(
            "hmoe: a dispatcher cannot grow in a split call. Give it max_tokens, or make a plan and call "
            "begin_dispatch(plan, tokens)."
        )
    send = _begin(_by_routing(routed, path, sent, False, False))
    return Pending(lambda: _end(send, routed.channel, sent))


def may_lend(device: torch.device, one_stream: bool) -> bool:
    """Whether an operator may leave rows in hmoe's own memory.

    Autograd would keep an inbox for too long, a graph needs the strides that it was promised, and
    `record_stream` protects only PyTorch's own memory.
    """
    return (one_stream or device.type == "cpu") and is_plain_inference()


def _rows_and_coding(sent: Sent) -> tuple[Any, ...]:
    if isinstance(sent, Tensor):
        return sent, None, None, "plain", "none", 0.0
    if isinstance(sent, TokensToQuantize):
        coding = "quantize_and_decode" if sent.decode else "quantize"
        return sent.tokens, None, None, coding, sent.format, float(sent.largest_magnitude)
    scales = None if sent.scales is None else bytes_of(sent.scales)
    row_scales = None if sent.row_scales is None else sent.row_scales.detach()
    return bytes_of(sent.codes), scales, row_scales, "coded", sent.format or "none", 0.0


def _by_plan(plan: Plan, sent: Sent, one_stream: bool = False) -> Send:
    _check_sent(sent)
    coded = _rows_and_coding(sent)
    # The weights of `dispatch_tokens` came with its plan, and so does their gradient.
    weighting = "output" if plan.path == "tokens" else plan.engine.options.weighting
    settings: tuple[Any, ...] = weighting, 0, plan.inbox_rows, may_lend(coded[0].device, one_stream), False
    return Send(plan.handle, "planned", None, plan.weights, None, *coded, *settings)


def _by_routing(routed: Routed, path: str, sent: Sent, one_stream: bool, may_rebuild: bool) -> Send:
    channel, ids, weights, live_tokens, tag = _checked(routed, path, sent, may_rebuild)
    coded = _rows_and_coding(sent)
    settings: tuple[Any, ...] = (
        channel.engine.options.weighting,
        tag,
        0,
        may_lend(coded[0].device, one_stream),
        may_rebuild,
    )
    return Send(channel.handle, path, ids, weights, live_tokens, *coded, *settings)


def _begin(send: Send) -> Send:
    return Send(*send[:-1], dispatch_ops.begin_dispatch(*send))


def _end(send: Send, source: Plan | Channel, sent: Sent) -> Any:
    weights, rows, *others = dispatch_ops.dispatch(*send)
    plan = (
        source
        if isinstance(source, Plan)
        else Plan(source, others.pop(), send.path, send.weights, rows.shape[0])
    )
    if plan.path != "tokens" or send.path == "tokens":
        plan.receive_weights(weights)
    if send.arrives_coded():
        if isinstance(sent, CodedRows):
            dtypes = [None if part is None else part.dtype for part in sent.parts()]
        else:
            dtypes = list(DTYPES[send.row_format])
        parts = zip((rows, *others[:2]), dtypes, strict=True)
        typed: list[Any] = [None if dtype is None else part.view(dtype) for part, dtype in parts]
        rows = CodedRows(typed[0], typed[1], typed[2], sent.format)
    return TokenInbox(plan, rows, others[-1], weights) if send.path == "tokens" else Inbox(plan, rows)


def _check_sent(sent: Sent) -> None:
    if isinstance(sent, (CodedRows, TokensToQuantize)):
        check_coded(sent)
    else:
        require_matrix("tokens", sent)


def _checked(routed: Routed, path: str, sent: Sent | None, may_rebuild: bool = True) -> Routed:
    """Bad input raises on all ranks."""
    channel, ids, weights, live_tokens, tag = routed
    try:
        _check_routing(routed)
        if sent is not None or path != "planned":
            _check_tokens(sent, ids)
    except ValueError as failure:
        if torch.compiler.is_compiling():
            raise
        _refuse(channel, path, sent, str(failure), may_rebuild)
    return Routed(channel, ids, weights.float(), None if live_tokens is None else live_tokens.view(1), tag)


def _check_routing(routed: Routed) -> None:
    _, ids, weights, live_tokens, tag = routed
    require_matrix("ids", ids)
    require_matrix("weights", weights)
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"hmoe: ids has the wrong dtype, {ids.dtype}; it must be int32 or int64.")
    if live_tokens is not None:
        require_tensor("live_tokens", live_tokens)
        if live_tokens.dtype != torch.int32 or live_tokens.numel() != 1:
            raise ValueError(f"hmoe: live_tokens is {live_tokens!r}; it must be a tensor of one int32.")
    if not (isinstance(tag, int) and 0 <= tag < TAGS):
        raise ValueError(f"hmoe: tag is {tag!r}; it must be an integer from 0 to {TAGS - 1}.")


def _check_tokens(sent: Any, ids: Tensor) -> None:
    _check_sent(sent)
    if isinstance(sent, CodedRows):
        return
    tokens = sent.tokens if isinstance(sent, TokensToQuantize) else sent
    if tokens.dtype not in TOKEN_DTYPES:
        raise ValueError(f"hmoe: tokens are {tokens.dtype}; they must be float32, bfloat16 or float16.")
    if tokens.shape[0] != ids.shape[0]:
        raise ValueError(f"hmoe: there are {len(tokens)} tokens, but ids has {len(ids)} rows.")


def _refuse(channel: Channel, path: str, sent: Sent | None, cause: str, may_rebuild: bool) -> NoReturn:
    """The refusal must look like the call that the others make, as far as the bad input shows that."""
    row_format, widths = "none", (0, 0, 0)
    if isinstance(sent, CodedRows) and sent.format is None:
        codes, scales, row_scales = map(_row_bytes, sent.parts())
        widths = codes, scales, row_scales // torch.float32.itemsize
    elif isinstance(sent, (CodedRows, TokensToQuantize)) and is_format(sent.format):
        row_format = str(sent.format)
    attempt = Attempt(path, channel.engine.form, 0, cause, row_format, widths, may_rebuild)
    channel.engine.start(channel, attempt, 0, lambda *_: None)
    raise ValueError(cause)


def _row_bytes(part: object) -> int:
    return part.shape[-1] * part.element_size() if isinstance(part, Tensor) and part.dim() > 0 else 0
