"""What each kind of operation does on a `SplitTensor`. One that fits no rule is refused."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.groups import ranks_of
from ..ops.handles import target_of
from ..ops.placement import Layout
from ..ops.replicas import table_from, transfer
from .arguments import map_tensors, named_arguments, schema_of, tensors_in, written
from .split_operands import first_split, holding, own_part
from .split_reductions import REDUCTIONS, check_for_overflow, reduce_over_experts
from .split_tensor import SplitTensor

Rule = Callable[[Any, SplitTensor, Any, dict[str, Any]], Any]

# Beside the pointwise operators, these treat each index of the first dimension on its own.
_BY_ROW = {
    *("_to_copy", "alias", "clone", "copy", "detach", "fill", "zero", "bmm", "baddbmm", "masked_fill"),
    *("empty_like", "full_like", "ones_like", "zeros_like", "floor_divide", "nan_to_num"),
}
# These do so too, unless they are told to work along it. Others, as `renorm`, name the dimension they keep.
_ALONG = {
    *("cat", "stack", "split", "split_with_sizes", "unsafe_split", "unbind", "select", "narrow", "unfold"),
    *("squeeze", "unsqueeze", "transpose", "diagonal", "flip", "roll", "rot90", "linalg_cross", "glu"),
    *("select_scatter", "slice_scatter", "diagonal_scatter", "gather", "scatter", "scatter_add"),
    *("scatter_reduce", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "kthvalue", "mode"),
    *("nanmedian", "std_mean", "var_mean", "softmax", "log_softmax", "_softmax", "_log_softmax"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "_fft_c2c", "_fft_c2r", "_fft_r2c"),
}
_SPREADING = {"slice_backward", "select_backward", "diagonal_backward", "unfold_backward"}
_RESHAPING = {"view", "_unsafe_view", "expand"}
_FACTORIES = {"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
_DIMENSIONS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_NORMAL_BLOCK = 16  # PyTorch's CPU generator turns uniform numbers into normal ones in blocks of this many


def apply(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    split = first_split(args, kwargs)
    assert split is not None
    return _rule_for(operation)(operation, split, args, kwargs)


@functools.cache
def _rule_for(operation: Any) -> Rule:
    name = operation.overloadpacket.__name__
    if operation.namespace == "c10d":
        return _send
    if operation.namespace != "aten":
        return _OWN_RULES.get(f"{operation.namespace}::{name}", _refuse)
    if name in _OWN_RULES:
        return _OWN_RULES[name]
    if name.startswith(("_foreach_", "_fused_")):
        return _each_of_lists
    # Only inference mode lets these arrive whole.
    if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return lambda operation, _, args, kwargs: operation.decompose(*args, **kwargs)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return _draw
    if name in _RESHAPING | _FACTORIES:
        return _reshape
    if name in REDUCTIONS or torch.Tag.reduction in operation.tags:
        return _reduce
    if name in _SPREADING:
        return _spread
    if name.removesuffix("_") in _ALONG:
        return _along_other_dimensions
    return _by_row if _is_by_row(name) else _refuse


@functools.cache
def _is_by_row(name: str) -> bool:
    """Not every overload of a pointwise operator has the tag."""
    plain = getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = [] if plain is None else [getattr(plain, each) for each in plain.overloads()]
    return name.removesuffix("_") in _BY_ROW or any(torch.Tag.pointwise in each.tags for each in overloads)


def as_split(like: SplitTensor, given: Tensor, what: str) -> SplitTensor:
    if isinstance(given, SplitTensor):
        return given
    if given.dim() != like.dim() or len(given) != len(like):
        like.refuse(what)
    return holding(like, own_part(like, given.detach(), what).clone())


def _refuse(operation: Any, split: SplitTensor, *_: Any) -> Any:
    split.refuse(operation)


def _by_row(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    targets = written(operation, args, kwargs)
    if not all(isinstance(target, SplitTensor) for target in targets):
        split.refuse(f"{operation} into a plain tensor")
    local_args, local_kwargs = map_tensors(lambda each: own_part(split, each, operation), (args, kwargs))
    result = operation(*local_args, **local_kwargs)
    if targets:
        if any(target.local_rows.shape[1:] != target.shape[1:] for target in targets):
            split.refuse(f"{operation} into a tensor of another shape")
        return targets[0] if len(targets) == 1 else tuple(targets)
    if split.is_meta and isinstance(result, Tensor) and operation.overloadpacket is torch.ops.aten.empty_like:
        if result.is_floating_point():
            result.fill_(math.nan)  # so that experts which are never loaded cannot pass for good ones
    return map_tensors(lambda rows: holding(split, rows), result)


def _touches_experts(operation: Any, split: SplitTensor, given: dict[str, Any]) -> bool:
    """True too if the operation names no dimension, and so may work on all."""
    adds_one = operation.overloadpacket in (torch.ops.aten.unsqueeze, torch.ops.aten.stack)
    named = [given[name] for name in _DIMENSIONS if given.get(name) is not None]
    dimensions = [
        each for value in named for each in (value if isinstance(value, (list, tuple)) else [value])
    ]
    return not dimensions or any(each % (split.dim() + adds_one) == 0 for each in dimensions)


def _along_other_dimensions(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    given = named_arguments(operation, args, kwargs)
    # A shorter index would pick some of the experts, where arithmetic would broadcast.
    fewer = any(each.dim() == split.dim() and len(each) != len(split) for each in tensors_in(given))
    if fewer or _touches_experts(operation, split, given) or torch.Tag.inplace_view in operation.tags:
        split.refuse(operation)
    return _by_row(operation, split, args, kwargs)


def _spread(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Puts the gradient of a part of each expert among zeros of the shape that `args[1]` gives."""
    shape, given = args[1], named_arguments(operation, args, kwargs)
    if shape[0] != len(split) or any(given[name] % len(shape) == 0 for name in _DIMENSIONS if name in given):
        split.refuse(operation)
    rows = split.local_rows
    return holding(split, operation(rows, [len(rows), *shape[1:]], *args[2:], **kwargs))


def _reduce(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if _touches_experts(operation, split, named_arguments(operation, args, kwargs)):
        return reduce_over_experts(operation, split, args, kwargs)
    return _by_row(operation, split, args, kwargs)


def _multiply(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if first_split(args[1:], kwargs) is not None or kwargs:
        split.refuse(operation)
    return holding(split, operation(split.local_rows, *args[1:]))


def _permute(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[1][0] % split.dim() != 0:
        split.refuse(operation)
    return _by_row(operation, split, args, kwargs)


def _slice(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    given = named_arguments(operation, args, kwargs)
    if given["dim"] % split.dim() != 0:
        return _by_row(operation, split, args, kwargs)
    start, end, step = slice(given["start"], given["end"], given["step"]).indices(len(split))
    if (start, end) != (0, len(split)) or len(split) // split.expert_layout.total % step != 0:
        split.refuse("taking some of the experts")
    return holding(split, split.local_rows[::step], len(split) // step)


def _reshape(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """The first dimension must still be a whole number of rows for each expert."""
    name, layout = operation.overloadpacket.__name__, split.expert_layout
    if isinstance(args[1], torch.dtype):
        return _by_row(operation, split, args, kwargs)
    if name in _FACTORIES:
        shape = list(args[1])
        if not shape or shape[0] != len(split):
            return operation(split.local_rows, *args[1:], **kwargs)
    else:
        shape = list(operation(torch.empty(split.shape, device="meta"), *args[1:], **kwargs).shape)
        kept = len(shape) == split.dim() and shape[0] == len(split)
        if not shape or shape[0] % layout.total != 0 or (name == "expand" and not kept):
            split.refuse(f"{operation} to {shape}")
    local_shape = [shape[0] // layout.total * len(layout.experts), *shape[1:]]
    return holding(split, operation(split.local_rows, local_shape, *args[2:], **kwargs), shape[0])


def _draw(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Every rank draws every expert's numbers, one expert at a time, and keeps those of its own."""
    if (
        args[0] is not split
        or first_split(args[1:], kwargs) is not None
        or len(schema_of(operation).returns) > 1
    ):
        split.refuse(operation)
    if split.is_meta:
        return _by_row(operation, split, args, kwargs)
    layout, in_place = split.expert_layout, bool(written(operation, args, kwargs))
    expert_shape = len(split) // layout.total, *split.shape[1:]
    rows = split.local_rows.unflatten(0, (len(layout.experts), expert_shape[0]))
    together = 1 if math.prod(expert_shape) % _NORMAL_BLOCK == 0 else layout.total
    result = rows if in_place else None
    for first in range(0, layout.total, together):
        own = [(slot, e - first) for slot, e in enumerate(layout.experts) if first <= e < first + together]
        some = rows.new_zeros(together, *expert_shape)
        for slot, place in own:
            some[place] = rows[slot]
        drawn = operation(some.flatten(0, 1), *args[1:], **kwargs).view(some.shape)
        result = drawn.new_empty(rows.shape) if result is None else result
        for slot, place in own:
            result[slot] = drawn[place]
    assert result is not None
    return split if in_place else holding(split, result.flatten(0, 1))


def _each_of_lists(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """One call for the whole lists, in which tensors at the same place belong together."""
    name = operation.overloadpacket.__name__.removeprefix("_foreach_")
    if name in ("norm", "max"):
        reduce = torch.max if name == "max" else torch.linalg.vector_norm
        return [reduce(each, *args[1:2], **kwargs) for each in args[0]]
    is_optimizer = name.startswith("_fused_") and written(operation, args, kwargs)
    if not (is_optimizer or _is_by_row(name)):
        split.refuse(operation)
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, (list, tuple)) and each]
    splits = [first_split(together) for together in zip(*lists, strict=True)]
    for targets in written(operation, args, kwargs):
        for each, target in zip(splits, targets, strict=False):
            if each is not None and not isinstance(target, SplitTensor) and target.dim() > 0:
                each.refuse(f"{operation} into a plain tensor")

    def local(given: Any) -> Any:
        if not isinstance(given, (list, tuple)):
            return own_part(split, given, operation) if isinstance(given, Tensor) else given
        pairs = zip(splits, given, strict=False)
        return [own_part(s, t, operation) if s is not None and isinstance(t, Tensor) else t for s, t in pairs]

    results = operation(*map(local, args), **{name: local(each) for name, each in kwargs.items()})
    if results is None:
        return None
    return [rows if each is None else holding(each, rows) for each, rows in zip(splits, results, strict=True)]


def _send(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Ranks that hold the same experts for other tokens may broadcast and reduce them."""
    group = dist.ProcessGroup.unbox(named_arguments(operation, args, kwargs)["process_group"])
    own = target_of(split.expert_layout.engine_key).group
    among_peers = own is not None and len(set(ranks_of(group)) & set(ranks_of(own))) > 1
    if among_peers or operation.overloadpacket.__name__ not in ("allreduce_", "broadcast_"):
        split.refuse(f"{operation}, which takes the ranks' different experts for copies of one tensor,")
    return args[0], operation([own_part(split, each, operation) for each in args[0]], *args[1:], **kwargs)[1]


def _move(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    channel, before, _, after, *_ = args
    if table_from(before) != split.expert_layout.placement:
        split.refuse("moving experts from a placement that they are not in")
    return moved(
        split,
        Layout(table_from(after), split.expert_layout.rank, target_of(channel).engine.layout.engine_key),
    )


def moved(split: SplitTensor, layout: Layout) -> SplitTensor:
    """Collective."""
    before = split.expert_layout
    rows = split.local_rows.unflatten(0, (len(before.experts), len(split) // before.total))
    rows = transfer(target_of(layout.engine_key), before.placement, rows, layout.placement, False)
    return SplitTensor(rows.flatten(0, 1), layout, len(split))


_OWN_RULES: dict[str, Rule] = {
    "mm": _multiply,
    "permute": _permute,
    "slice": _slice,
    "_amp_foreach_non_finite_check_and_unscale_": check_for_overflow,
    "is_same_size": lambda _operation, _split, args, _: args[0].shape == args[1].shape,
    "is_pinned": lambda _operation, split, *_: split.local_rows.is_pinned(),
    "hmoe::local_rows": lambda _operation, split, *_: split.local_rows.detach(),
    "hmoe::split_like": lambda _operation, split, args, _: holding(split, args[0].detach()),
    "hmoe::move_experts": _move,
}
