"""The top-k gates with given ids, expert scales, and identity and skip experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._routing import Gate
from ._routing_calls import as_ids, as_mask, call_here, empty_routing

DEEPSEEK_V4 = Gate(score="sqrt_softplus", renormalize=True, scale=1.5)
GEMMA4 = Gate(renormalize=True)
KOLIBRI1 = Gate(score="sigmoid", bias_on="logits")
LONGCAT_FLASH = Gate(scale=6.0, identity_experts=256)
ZAYA1 = Gate(skip_experts=1)


class Choices(NamedTuple):
    ids: Tensor  # [tokens, top_k] int32, for a plan; -1 for padding, and for identity and skip experts
    weights: Tensor  # [tokens, top_k] float32
    chosen_ids: Tensor  # as `ids`, but with the identity and skip experts' columns of the logits
    identity_weights: Tensor  # [tokens] float32: the sum of each token's weights for identity experts


class _Choose(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        scales: Tensor | None,
        top_k: int,
        gate: Gate,
        constants: dict[str, Tensor | None],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ids, weights = empty_routing(logits, top_k)
        chosen_ids, identity_weights = torch.empty_like(ids), weights.new_zeros(len(logits))
        call_here(
            "Gates",
            "top_k",
            gate,
            logits=logits,
            ids=ids,
            weights=weights,
            chosen_ids=chosen_ids,
            expert_scales=scales,
            identity_weights=identity_weights if gate.identity_experts else None,
            **constants,
        )
        ctx.gate = gate
        ctx.save_for_backward(logits, scales, constants["mask"], ids, weights, chosen_ids)
        ctx.mark_non_differentiable(ids, chosen_ids)
        return ids, weights, chosen_ids, identity_weights

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, _ids: Tensor, of_weights: Tensor, _chosen_ids: Tensor, of_identity: Tensor
    ) -> tuple[Tensor, Tensor | None, None, None, None]:
        logits, scales, mask, ids, weights, chosen_ids = ctx.saved_tensors
        of_logits = logits.new_empty(logits.shape)
        of_scales = scales.new_empty(scales.shape) if ctx.needs_input_grad[1] else None
        # Given the forward pass's choices, this needs no bias, which balancing may have changed since.
        call_here(
            "Gates",
            "top_k",
            ctx.gate,
            logits=logits,
            mask=mask,
            ids=ids,
            weights=weights,
            given_ids=chosen_ids,
            expert_scales=scales,
            weights_gradient=of_weights,
            identity_weights_gradient=of_identity,
            logits_gradient=of_logits,
            expert_scales_gradient=of_scales,
        )
        return of_logits, of_scales, None, None, None


@torch.compiler.disable
def choose(
    logits: Tensor,
    top_k: int,
    gate: Gate,
    *,
    bias: Tensor | None = None,
    given_ids: Tensor | None = None,
    token_ids: Tensor | None = None,
    expert_scales: Tensor | None = None,
    mask: Tensor | None = None,
) -> Choices:
    """As `route`, with the other arrays of `hmoe::gates::top_k`, and a `mask` that is 0 for padding.

    `given_ids`, `[tokens, top_k]`, replaces the choice; with `token_ids` it is a `[vocabulary, top_k]` table.
    Gradients reach the logits and `expert_scales`, `[experts]`. Local; does not wait for a GPU.
    """
    constants = {
        "bias": None if bias is None else bias.detach().float(),
        "given_ids": None if given_ids is None else as_ids("given_ids", given_ids),
        "token_ids": None if token_ids is None else as_ids("token_ids", token_ids).long().flatten(),
        "mask": as_mask(mask),
    }
    scales = None if expert_scales is None else expert_scales.float()
    return Choices(*_Choose.apply(logits, scales, top_k, gate, constants))
