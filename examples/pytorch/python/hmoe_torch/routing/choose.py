"""Runs a gate, forward and backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.engine import Channel
from ..ops.handles import target_of
from ..ops.library import only, operator
from .calls import (
    Ranks,
    Seed,
    as_floats,
    as_ids,
    as_mask,
    as_seed,
    call,
    check_logits,
    draw_seed,
    empty_routing,
    first_token_of,
    handle_of,
    number_of,
    options_from,
    require_integers,
)
from .gates import AnyGate, Gate, SparseMixer, Swipe, TopologyAware


class Choices(NamedTuple):
    ids: Tensor  # [tokens, top_k] int32, for a plan; -1 for padding, and for identity and skip experts
    weights: Tensor  # [tokens, top_k] float32
    chosen_ids: Tensor  # as `ids`, but with the identity and skip experts' columns of the logits
    identity_weights: Tensor  # [tokens] float32: the sum of each token's weights for identity experts


class _Batch(NamedTuple):
    """The arguments of `hmoe::route`. It is in training if there is a seed."""

    logits: Tensor
    expert_scales: Tensor | None
    noise_logits: Tensor | None
    bias: Tensor | None
    given_ids: Tensor | None
    token_ids: Tensor | None
    mask: Tensor | None
    seed: Tensor | None
    ranks: Tensor | None
    gate: str
    top_k: int
    first_token: int

    def run(self, **others: Tensor | None) -> None:
        arrays = {name: self[place] for place, name in enumerate(self._fields[:_ARRAYS])}
        gate, table = options_from(self.gate), None
        if gate.kind in (Swipe.kind, TopologyAware.kind) and self.ranks is not None:
            table = (
                over.engine.layout.placement if isinstance(over := target_of(self.ranks), Channel) else None
            )
        call("gate", self.ranks, gate, arrays | others, number_of(self.seed), self.first_token, table)


_ARRAYS, _TENSORS = _Batch._fields.index("seed"), _Batch._fields.index("gate")
_BATCH = (
    "Tensor logits, Tensor? expert_scales, Tensor? noise_logits, Tensor? bias, Tensor? given_ids, "
    "Tensor? token_ids, Tensor? mask, Tensor? seed, Tensor? ranks, str gate, int top_k, SymInt first_token"
)


def _choices_like(*arguments: Any) -> tuple[Tensor, ...]:
    batch = _Batch(*arguments)
    ids, weights = empty_routing(batch.logits, batch.top_k)
    return weights, ids, torch.empty_like(ids), weights.new_zeros(ids.shape[0])  # opcheck wants floats first


@operator(f"route({_BATCH}) -> (Tensor, Tensor, Tensor, Tensor)", _choices_like)
def _route(*arguments: Any) -> tuple[Tensor, ...]:
    batch = _Batch(*arguments)
    weights, ids, chosen_ids, identity_weights = choices = _choices_like(*arguments)
    if (gate := options_from(batch.gate)).kind == Gate.kind:
        of_identities = identity_weights if gate.identity_experts else None
        batch.run(ids=ids, weights=weights, chosen_ids=chosen_ids, identity_weights=of_identities)
    else:
        batch.run(ids=ids, weights=weights)
        chosen_ids.copy_(ids)
    return choices


def _gradients_like(
    ids: Tensor, weights: Tensor, of_weights: Tensor, of_identity: Tensor, *arguments: Any
) -> Any:
    logits, *others = arguments[:3]
    return logits.new_empty(logits.shape), *(weights.new_zeros(0 if t is None else t.shape) for t in others)


@operator(
    f"route_backward(Tensor ids, Tensor weights, Tensor of_weights, Tensor of_identity, {_BATCH})"
    " -> (Tensor, Tensor, Tensor)",
    _gradients_like,
    ordered=False,
)
def _route_backward(
    ids: Tensor, weights: Tensor, of_weights: Tensor, of_identity: Tensor, *arguments: Any
) -> Any:
    batch = _Batch(*arguments)
    of_logits, of_scales, of_noise = gradients = _gradients_like(
        ids, weights, of_weights, of_identity, *arguments
    )
    batch.run(
        ids=ids,
        weights=weights,
        weights_gradient=of_weights,
        identity_weights_gradient=of_identity,
        logits_gradient=of_logits,
        expert_scales_gradient=None if batch.expert_scales is None else of_scales,
        noise_gradient=None if batch.noise_logits is None else of_noise,
    )
    return gradients


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    batch = _Batch(*inputs)._replace(ranks=None)
    weights, ids, chosen_ids, _ = output
    if options_from(batch.gate).kind == Gate.kind:
        # Given the forward pass's choices, it needs no bias, which balancing may have changed since.
        batch = batch._replace(bias=None, given_ids=chosen_ids, token_ids=None)
    ctx.save_for_backward(ids, weights, *batch[:_TENSORS])
    ctx.settings = batch[_TENSORS:]


def _differentiate(ctx: Any, of_weights: Tensor, _ids: Any, _chosen_ids: Any, of_identity: Tensor) -> Any:
    ids, weights, *tensors = ctx.saved_tensors
    gradients = _route_backward(ids, weights, of_weights, of_identity, *tensors, *ctx.settings)
    return only(len(_Batch._fields), {i: each for i, each in enumerate(gradients) if ctx.needs_input_grad[i]})


_route.register_autograd(_differentiate, setup_context=_remember)


def choose(
    logits: Tensor,
    top_k: int,
    gate: AnyGate,
    *,
    bias: Tensor | None = None,
    given_ids: Tensor | None = None,
    token_ids: Tensor | None = None,
    expert_scales: Tensor | None = None,
    noise_logits: Tensor | None = None,
    mask: Tensor | None = None,
    training: bool = False,
    seed: Seed = None,
    first_token: int | None = None,
    ranks: Ranks | None = None,
) -> Choices:
    """Runs any gate, with the arrays that it takes and a `mask` that is 0 for padding.

    `given_ids`, `[tokens, top_k]`, replaces the choice; with `token_ids` it is a `[vocabulary, top_k]` table.
    Gradients reach the logits, `noise_logits` and `expert_scales`, `[experts]`. With `ranks`, the gates
    that look at the whole batch are collective. Does not wait for a GPU.

    In `training`, a token's draws depend on `seed` and on `first_token` plus its row. With no `seed`, each
    call takes one from PyTorch's CPU generator. With `ranks` and no `first_token`, each rank draws its own.
    """
    check_logits(logits, top_k)
    if not isinstance(gate, AnyGate):
        raise ValueError(
            f"hmoe: gate is a {type(gate).__name__}; it must be a Gate, or one of hmoe_torch.gates."
        )
    arrays = {
        "expert_scales": as_floats("expert_scales", expert_scales),
        "noise_logits": as_floats("noise_logits", noise_logits),
        "bias": None if bias is None else as_floats("bias", bias.detach()),
        "given_ids": None if given_ids is None else as_ids("given_ids", given_ids),
        "token_ids": None if token_ids is None else _as_token_ids(token_ids),
    }
    for name, given in arrays.items():
        if given is not None and name not in gate.arrays:
            raise ValueError(f"hmoe: the gate {type(gate).__name__} takes no {name}.")
    draws = (draw_seed() if seed is None else as_seed(seed)) if training and gate.draws else None
    others = (
        as_mask(mask),
        draws,
        handle_of(ranks),
        gate.description,
        top_k,
        first_token_of(first_token, ranks),
    )
    weights, ids, chosen_ids, identity_weights = _route(logits, *arrays.values(), *others)
    return Choices(ids, weights, chosen_ids, identity_weights)


def _as_token_ids(token_ids: Tensor) -> Tensor:
    require_integers("token_ids", token_ids)
    return token_ids.long().flatten()


def route(logits: Tensor, top_k: int, gate: AnyGate, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turns `[tokens, experts]` logits into `[tokens, top_k]` int32 ids and float32 weights, best first.

    `bias`, `[experts]`, steers the choice and never enters a weight. Local; does not wait for a GPU.
    """
    if isinstance(gate, Gate) and gate.identity_experts:
        raise ValueError("hmoe: this gate has identity experts, whose identity_weights only choose gives.")
    return choose(logits, top_k, gate, bias=bias)[:2]


def sparsemixer(
    logits: Tensor,
    jitter: float = 0.01,
    *,
    training: bool = False,
    seed: Seed = None,
    first_token: int = 0,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The ids and weights of `choose` with `SparseMixer(jitter)`."""
    gate = SparseMixer(jitter)
    return choose(logits, 2, gate, mask=mask, training=training, seed=seed, first_token=first_token)[:2]
