"""The top-k gates."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._place import Place, require_matrix


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The fields of `hmoe::gates::top_k`."""

    score: Literal["softmax", "sigmoid", "softmax_of_top_k", "sqrt_softplus"] = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_score: Literal["max", "sum_top2"] = "max"
    bias_on: Literal["scores", "logits"] = "scores"
    identity_experts: int = 0
    skip_experts: int = 0


MIXTRAL = Gate(renormalize=True)
QWEN3_MOE = Gate(renormalize=True)
DEEPSEEK_V3 = Gate(
    score="sigmoid", renormalize=True, scale=2.5, groups=8, top_groups=4, group_score="sum_top2"
)


@functools.cache
def _router_on(device: torch.device) -> tuple[Place, Any]:
    place = Place(device)
    return place, place.make("Router")


def _choose(logits: Tensor, top_k: int, gate: Gate, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    place, router = _router_on(logits.device)
    ids = logits.new_empty((len(logits), top_k), dtype=torch.int32)
    weights = logits.new_empty((len(logits), top_k), dtype=torch.float32)
    view = place.view
    router.route(gate, view("bias", bias), view("logits", logits), view("ids", ids), view("weights", weights))
    return ids, weights


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top_k: int, gate: Gate, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ids, weights = _choose(logits, top_k, gate, bias)
        ctx.gate = gate
        # A copy, because balancing changes the bias in place, perhaps before the backward pass.
        ctx.save_for_backward(None if bias is None else bias.clone(), logits, ids, weights)
        ctx.mark_non_differentiable(ids)
        return ids, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, weights_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        bias, logits, ids, weights = ctx.saved_tensors
        place, router = _router_on(logits.device)
        gradient = logits.new_empty(logits.shape)
        tensors = (bias, logits, ids, weights, weights_gradient, gradient)
        router.route_backward(ctx.gate, *(place.view("a gradient", tensor) for tensor in tensors))
        return gradient, None, None, None


@torch.compiler.disable
def route(logits: Tensor, top_k: int, gate: Gate, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turns `[tokens, experts]` logits into `[tokens, top_k]` int32 ids and float32 weights, best first.

    `bias`, `[experts]`, steers the choice and never enters a weight. Local; does not wait for a GPU.
    """
    require_matrix("logits", logits)
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"hmoe: top_k is {top_k}; it must be from 1 to the {logits.shape[1]} experts.")
    bias = None if bias is None else bias.float()
    if torch.is_grad_enabled():
        return _Route.apply(logits, top_k, gate, bias)
    return _choose(logits, top_k, gate, bias)
