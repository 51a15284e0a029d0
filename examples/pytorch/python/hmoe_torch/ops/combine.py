"""Brings the experts' results back to their tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dispatch import may_lend
from .engine import check_before_optimizer_steps
from .formats import RowFormat, native_format
from .handles import fake_handle, handle_for, target_of
from .library import only, operator
from .pending import Begun, Pending
from .place import packed, require_matrix, require_tensor
from .plan import Made, Plan


class _Return(NamedTuple):
    """The arguments of `hmoe::combine`."""

    plan: Tensor
    rows: Tensor
    weights: Tensor  # the plan has its own copy; they are an input so that their gradient has a path
    addend: Tensor | None
    between_nodes: str
    by_token: bool
    weighs: bool
    lends: bool  # whether a split call may read its inputs in place
    begun: Tensor | None = None  # from `hmoe::begin_combine`, whose call this one then only ends


_RETURN = (
    "Tensor plan, Tensor rows, Tensor weights, Tensor? addend, str between_nodes, bool by_token, bool "
    "weighs, bool lends, Tensor? begun"
)
_ROWS, _WEIGHTS, _ADDEND = (_Return._fields.index(name) for name in ("rows", "weights", "addend"))


def _output_like(*arguments: Any) -> Tensor:
    back = _Return(*arguments)
    return back.rows.new_empty(back.weights.shape[0], back.rows.shape[1])


def _tensors(back: _Return, made: Made) -> dict[str, Tensor]:
    return made.built.place.usable({"sums" if back.by_token else "rows": back.rows, "addend": back.addend})


@operator(f"begin_combine({_RETURN}) -> Tensor", lambda *_: fake_handle())
def _begin_combine(*arguments: Any) -> Tensor:
    back = _Return(*arguments)
    made: Made = target_of(back.plan)
    tensors = {name: each if back.lends else packed(each) for name, each in _tensors(back, made).items()}
    tensors["output"] = _output_like(*arguments)
    place, native = made.built
    begun = place.call_with(native.begin_combine, tensors, made.native, back.between_nodes)
    return handle_for(Begun(begun, made.built, tensors), owns=True)


_begin_combine.register_autograd(
    lambda ctx, _: (None,) * len(_Return._fields),
    setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(output),
)


@operator(f"combine({_RETURN}) -> Tensor", _output_like)
def _combine(*arguments: Any) -> Tensor:
    back = _Return(*arguments)
    # A recomputation may find its split call over, and then makes the whole call.
    if back.begun is not None and (begun := target_of(back.begun)).native is not None:
        begun.end()
        return begun.tensors.pop("output")
    made: Made = target_of(back.plan)
    output = _output_like(*arguments)
    place, native = made.built
    try:
        place.call_with(
            native.combine, _tensors(back, made) | {"output": output}, made.native, back.between_nodes
        )
    except ValueError as failure:
        if made.confers is not None:
            made.confers.give_up(failure)
        raise
    return output


def _gradients_like(
    plan: Tensor, gradient: Tensor, rows: Tensor | None, inbox_rows: int, top_k: int
) -> tuple[Tensor, Tensor]:
    of_weights = gradient.new_empty(gradient.shape[0], 0 if rows is None else top_k, dtype=torch.float32)
    return gradient.new_empty(inbox_rows, gradient.shape[1]), of_weights


@operator(
    "combine_backward(Tensor plan, Tensor gradient, Tensor? rows, SymInt inbox_rows, SymInt top_k)"
    " -> (Tensor, Tensor)",
    _gradients_like,
)
def _combine_backward(
    plan: Tensor, gradient: Tensor, rows: Tensor | None, inbox_rows: int, top_k: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the rows and, if combine weighted those `rows`, that of the weights."""
    check_before_optimizer_steps()
    made: Made = target_of(plan)
    of_rows, of_weights = _gradients_like(plan, gradient, rows, made.native.inbox_rows(), top_k)
    tensors = {"gradient": gradient, "rows": rows, "rows_gradient": of_rows, "weights_gradient": of_weights}
    place, native = made.built
    place.call(native.combine_backward, tensors, made.native)
    return of_rows, of_weights


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    back = _Return(*inputs)
    ctx.plan, ctx.sizes, ctx.weighs = back.plan, (back.rows.shape[0], back.weights.shape[1]), back.weighs
    ctx.save_for_backward(back.rows if back.weighs else None)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_rows, of_weights = _combine_backward(ctx.plan, gradient, ctx.saved_tensors[0], *ctx.sizes)
    found = {_ROWS: of_rows, _WEIGHTS: of_weights if ctx.weighs else None}
    return only(len(_Return._fields), found | {_ADDEND: gradient if ctx.needs_input_grad[_ADDEND] else None})


_combine.register_autograd(_differentiate, setup_context=_remember)


def _describe(
    plan: Plan,
    rows: Tensor,
    addend: Tensor | None,
    between_nodes: str | None,
    by_token: bool,
    lends: bool = False,
) -> _Return:
    require_matrix("sums" if by_token else "rows", rows)
    if addend is not None:
        require_tensor("addend", addend)
    weighs = not by_token and plan.engine.options.weighting == "output"
    weights = plan.weights if weighs else plan.weights.detach()
    on_wire = native_format("between_nodes", between_nodes)
    return _Return(plan.handle, rows, weights, addend, on_wire, by_token, weighs, lends)


def combine(
    plan: Plan, rows: Tensor, addend: Tensor | None = None, *, between_nodes: RowFormat | None = None
) -> Tensor:
    """Returns each token's weighted sum of its `rows`, plus `addend`. Collective, as is its backward pass.

    `rows` are in the order that `dispatch` gave, and may have their own dtype and width. A format for
    `between_nodes` quantises the partial sums that cross the network; the gradients ignore that rounding.
    """
    return _combine(*_describe(plan, rows, addend, between_nodes, False))


def combine_tokens(
    plan: Plan, sums: Tensor, addend: Tensor | None = None, *, between_nodes: RowFormat | None = None
) -> Tensor:
    """Returns each token's sum of its rows on all ranks, plus `addend`. Collective, as is its backward pass.

    `sums` are in the order that `dispatch_tokens` gave, with the weights already applied. `between_nodes`
    is as in `combine`.
    """
    return _combine(*_describe(plan, sums, addend, between_nodes, True))


def begin_combine(
    plan: Plan, rows: Tensor, addend: Tensor | None = None, *, between_nodes: RowFormat | None = None
) -> Pending[Tensor]:
    """Begins `combine`, or `combine_tokens` if the plan needs that. Its backward pass is the blocking one."""
    require_tensor("rows", rows)
    back = _describe(plan, rows, addend, between_nodes, plan.path == "tokens", may_lend(rows.device, True))
    begun = _begin_combine(*back)
    return Pending(lambda: _combine(*back[:-1], begun))
