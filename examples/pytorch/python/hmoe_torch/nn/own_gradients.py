"""Makes PyTorch's gradient norm and overflow check cover experts that are separate modules, on all ranks.

Such a parameter is whole, and on one rank alone, so it is no `SplitTensor`. But the norm and the check decide
how every parameter is updated, and ranks that judged by their own experts would drift apart.
`clip_grad_norm_` takes each gradient's norm, stacks those, and takes the norm of the stack. Only that last
step communicates, once, so a single gradient's norm stays local and ranks may differ in their parameters.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..ops.private import global_name

_FEATURE = "training experts that are separate modules"


def _as_plain_tensors() -> Any:
    return global_name("torch._C", "DisableTorchFunctionSubclass", _FEATURE)()


class _Marked(Tensor):
    """Behaves, and is stored, as a plain tensor."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.as_subclass(Tensor).__deepcopy__(memo)


class ExpertGradient(_Marked):
    """The gradient of one rank's experts, whose others are on `group`.

    With no group it is whole, and the mark only lets its norm join those that `fully_shard` has split.
    """

    group: dist.ProcessGroup | None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _as_plain_tensors():
            if function is torch.linalg.vector_norm and args:
                return _norm_of(*args, **kwargs)
            if function is global_name("torch", "_foreach_norm", _FEATURE):
                return tuple(_norm_of(gradient, *args[1:], **kwargs) for gradient in args[0])
            result = function(*args, **kwargs)
            if function is global_name("torch", "_amp_foreach_non_finite_check_and_unscale_", _FEATURE):
                gradients, found_overflow, _ = args
                for group in dict.fromkeys(
                    each.group for each in gradients if isinstance(each, cls) and each.group
                ):
                    dist.all_reduce(found_overflow, dist.ReduceOp.MAX, group=group)
            # So that `p.grad = p.grad / n` is an expert's gradient still.
            source = args[0] if args else None
            if isinstance(source, cls) and type(result) is Tensor and result.shape == source.shape:
                return mark(result, source.group)
            return result


def mark(gradient: Tensor, group: dist.ProcessGroup | None) -> ExpertGradient:
    marked = gradient.as_subclass(ExpertGradient)
    marked.group = group
    return marked


class _Norms(_Marked):
    """Norms of gradients. Each has the group over which it is one rank's share, or None if it is whole."""

    groups: list[dist.ProcessGroup | None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _as_plain_tensors():
            if function is torch.stack and args and all(norm.dim() == 0 for norm in args[0]):
                groups = [norm.groups[0] if isinstance(norm, cls) else None for norm in args[0]]
                return _norms(torch.stack(_made_whole(args[0])), groups)
            if function is torch.linalg.vector_norm and args and args[0].dim() == 1:
                return _total_norm(*args, **kwargs)
            result = function(*args, **kwargs)
            return (
                _norms(result, args[0].groups)
                if function is Tensor.to and isinstance(args[0], cls)
                else result
            )


def _norms(values: Tensor, groups: list[dist.ProcessGroup | None]) -> _Norms:
    norms = values.as_subclass(_Norms)
    norms.groups = groups
    return norms


def _norm_of(gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(gradient, ExpertGradient):
        return torch.linalg.vector_norm(gradient, *args, **kwargs)
    # A rank may hold no expert, and an empty tensor has no largest element.
    norm = torch.linalg.vector_norm(gradient if gradient.numel() else gradient.new_zeros(1), *args, **kwargs)
    return _norms(norm, [gradient.group]) if norm.dim() == 0 else norm


def _made_whole(norms: list[Tensor]) -> list[Tensor]:
    """Completes the norms of gradients that `fully_shard` has split, with one reduction for each mesh."""
    whole = list(norms)
    for mesh in dict.fromkeys(norm.device_mesh for norm in norms if isinstance(norm, DTensor)):
        places = [i for i, norm in enumerate(norms) if isinstance(norm, DTensor) and norm.device_mesh == mesh]
        for i, value in zip(places, torch.stack([norms[i] for i in places]).full_tensor(), strict=True):
            whole[i] = value
    return whole


def _total_norm(norms: _Norms, *args: Any, **kwargs: Any) -> Tensor:
    terms = [norms[[i for i, owner in enumerate(norms.groups) if owner is None]]]
    for group in dict.fromkeys(owner for owner in norms.groups if owner is not None):
        shares = norms[[i for i, owner in enumerate(norms.groups) if owner is group]]
        mine = torch.linalg.vector_norm(shares, *args, **kwargs).reshape(1)
        everyone = [torch.empty_like(mine) for _ in range(group.size())]
        dist.all_gather(everyone, mine, group=group)
        terms += everyone
    return torch.linalg.vector_norm(torch.cat(terms), *args, **kwargs)
