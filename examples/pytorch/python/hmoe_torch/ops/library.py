"""Defines the operators of the namespace `hmoe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from .private import global_name, member

Function = Callable[..., Any]
_PLAIN = {Tensor, nn.Parameter, type(None), bool, int, float, str, list, torch.device, torch.dtype}
_TRACING = "tracing or compiling hmoe's calls"


def operator(signature: str, fake: Function, *, ordered: bool = True) -> Callable[[Function], Any]:
    """Makes the decorated function the kernel. The compiler never drops or reorders `ordered` operators.

    All ranks must make their collective calls in one order, even where a rank does not use a result.
    """
    name, parenthesis, schema = signature.partition("(")

    def define(kernel: Function) -> Any:
        # The compiler's CUDA graphs would replay the launches without the host's part of the call.
        tags = [torch.Tag.cudagraph_unsafe]
        defined = torch.library.custom_op(
            f"hmoe::{name}", kernel, mutates_args=(), schema=parenthesis + schema, tags=tags
        )
        defined.register_fake(_keep_order(defined) or fake if ordered else fake)

        def call(*arguments: Any) -> Any:
            return kernel(*arguments) if _needs_only_the_kernel(arguments) else defined(*arguments)

        vars(call)["register_autograd"] = defined.register_autograd
        return call

    return define


def is_plain_inference() -> bool:
    """Whether nothing records the operations that run now: no autograd, tracer or mode."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing():
        return False
    return global_name("torch._C", "_len_torch_dispatch_stack", "a call without gradients")() == 0


def _needs_only_the_kernel(arguments: tuple[Any, ...]) -> bool:
    """PyTorch's dispatcher takes longer than the rest of a decoding step's call."""
    return (
        is_plain_inference() and _PLAIN.issuperset(map(type, arguments)) and not has_torch_function(arguments)
    )


def _keep_order(defined: Any) -> Function | None:
    """If PyTorch cannot, it gives a fake kernel that says so. Eager calls still work."""
    try:
        effects = global_name("torch._library.effects", "EffectType", _TRACING)
        member(defined, "register_effect", _TRACING)(member(effects, "ORDERED", _TRACING))
    except RuntimeError as failure:
        cause = str(failure)

        def refuse(*_: object) -> None:
            raise RuntimeError(cause)

        return refuse
    return None


def only(arguments: int, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """A backward formula's result, from the gradients that it has, by their argument's position."""
    return tuple(gradients.get(position) for position in range(arguments))
