"""The auxiliary losses, as float32 scalars. They carry no coefficient, and do not wait for a GPU."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..ops.library import only, operator
from ..ops.place import require_tensor
from .calls import (
    Ranks,
    Seed,
    as_floats,
    as_ids,
    as_mask,
    as_seed,
    call,
    check_logits,
    describe,
    empty_routing,
    first_token_of,
    handle_of,
    number_of,
    options_from,
)
from .recomputation import counts_as_first_seen, is_recomputing


class _Batch(NamedTuple):
    """The arguments of `hmoe::loss`. It is in training if there is a seed."""

    logits: Tensor
    noise_logits: Tensor | None
    routed_ids: Tensor | None
    earlier_counts: Tensor | None
    running_counts: Tensor | None  # as they are before the call
    mask: Tensor | None
    seed: Tensor | None
    ranks: Tensor | None
    loss: str
    top_k: int
    first_token: int

    def run(self, **others: Tensor | None) -> None:
        ids, weights = empty_routing(self.logits, self.top_k)  # the library reads k from their shape
        arrays = {name: self[place] for place, name in enumerate(self._fields[:_ARRAYS])}
        tensors = arrays | others | {"ids": ids, "weights": weights}
        call("loss", self.ranks, options_from(self.loss), tensors, number_of(self.seed), self.first_token)


_ARRAYS = _Batch._fields.index("seed")
_BATCH = (
    "Tensor logits, Tensor? noise_logits, Tensor? routed_ids, Tensor? earlier_counts, Tensor? "
    "running_counts, Tensor? mask, Tensor? seed, Tensor? ranks, str loss, int top_k, SymInt first_token"
)


def _loss_like(*arguments: Any) -> tuple[Tensor, ...]:
    batch = _Batch(*arguments)
    new = batch.logits.new_empty
    counts = (batch.earlier_counts, batch.running_counts)
    return new((), dtype=torch.float32), *(new(0) if t is None else t.new_empty(t.shape) for t in counts)


@operator(f"loss({_BATCH}) -> (Tensor, Tensor, Tensor)", _loss_like)
def _loss(*arguments: Any) -> tuple[Tensor, ...]:
    """Gives the loss, the earlier counts that it used, and what the running counts are to become."""
    batch = _Batch(*arguments)
    loss, earlier, running = _loss_like(*arguments)
    if batch.earlier_counts is not None:
        earlier = counts_as_first_seen(batch.logits, batch.earlier_counts)
        batch = batch._replace(earlier_counts=earlier)
    batch.run(loss=loss.view(1), running_counts=None if batch.running_counts is None else running)
    if batch.running_counts is not None and is_recomputing():
        running.copy_(batch.running_counts)
    return loss, earlier, running


def _gradients_like(*arguments: Any) -> tuple[Tensor, Tensor]:
    """In float32, since a 16-bit gradient could underflow before a loss scale multiplies it."""
    logits, noise_logits = arguments[:2]
    shapes = logits.shape, 0 if noise_logits is None else noise_logits.shape
    return logits.new_zeros(shapes[0], dtype=torch.float32), logits.new_zeros(shapes[1], dtype=torch.float32)


@operator(f"loss_backward({_BATCH}) -> (Tensor, Tensor)", _gradients_like)
def _loss_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    batch = _Batch(*arguments)
    of_logits, of_noise = _gradients_like(*arguments)
    batch.run(logits_gradient=of_logits, noise_gradient=None if batch.noise_logits is None else of_noise)
    return of_logits, of_noise


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    batch = _Batch(*inputs)
    batch = batch._replace(
        earlier_counts=None if batch.earlier_counts is None else output[1], running_counts=None
    )
    ctx.save_for_backward(*batch[: _ARRAYS + 1])
    ctx.settings = batch[_ARRAYS + 1 :]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, of_loss: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    gradients = _loss_backward(*tensors, *ctx.settings)
    found = {i: (gradients[i] * of_loss).to(tensors[i].dtype) for i in (0, 1) if ctx.needs_input_grad[i]}
    return only(len(_Batch._fields), found)


_loss.register_autograd(_differentiate, setup_context=_remember)


def _compute(
    loss: str,
    logits: Tensor,
    top_k: int,
    mask: Tensor | None,
    ranks: Ranks | None,
    *,
    noise_logits: Tensor | None = None,
    routed_ids: Tensor | None = None,
    counts: tuple[Tensor | None, Tensor | None] = (None, None),
    seed: Tensor | None = None,
    first_token: int = 0,
) -> tuple[Tensor, ...]:
    check_logits(logits, top_k)
    tensors = logits, noise_logits, routed_ids, *counts, as_mask(mask), seed, handle_of(ranks)
    return _loss(*tensors, loss, top_k, first_token)


def balance_loss(
    logits: Tensor,
    top_k: int,
    *,
    formula: Literal["all_choices", "all_choices_times_k", "first_choice"] = "all_choices",
    score: Literal["softmax", "sigmoid", "softmax_of_top_k", "sqrt_softplus"] = "softmax",
    routed_ids: Tensor | None = None,
    earlier_counts: Tensor | None = None,
    running_counts: Tensor | None = None,
    mask: Tensor | None = None,
    ranks: Ranks | None = None,
) -> Tensor:
    """`hmoe::losses::balance`.

    It counts `routed_ids`, or else each token's `top_k` largest logits. The counts are `[experts + 1]` int64;
    `running_counts` is overwritten, though not by a recomputation, and may be the same tensor as
    `earlier_counts`. With `ranks` it is the loss of all their tokens, and collective both ways.
    """
    for name, counts in (("earlier_counts", earlier_counts), ("running_counts", running_counts)):
        if counts is not None:
            require_tensor(name, counts)
    loss, _, running = _compute(
        describe("balance", formula=formula, score=score),
        logits,
        top_k,
        mask,
        ranks,
        routed_ids=None if routed_ids is None else as_ids("routed_ids", routed_ids),
        counts=(earlier_counts, running_counts),
    )
    if running_counts is not None:
        # Selective checkpointing may repeat the operator's first answer, without running it.
        repeated = not torch.compiler.is_compiling() and is_recomputing()
        running_counts.copy_(running_counts if repeated else running)
    return loss


def z_loss(logits: Tensor, *, mask: Tensor | None = None, ranks: Ranks | None = None) -> Tensor:
    """The mean of `logsumexp(logits) ** 2` over the real tokens. Otherwise as `balance_loss`."""
    return _compute(describe("z"), logits, 1, mask, ranks)[0]


def alignment_loss(
    logits: Tensor, top_k: int, groups: int, *, mask: Tensor | None = None, ranks: Ranks | None = None
) -> Tensor:
    """The loss of the gate `Sam(groups)`. Otherwise as `balance_loss`."""
    return _compute(describe("alignment", groups=groups), logits, top_k, mask, ranks)[0]


def importance_and_load_loss(
    logits: Tensor,
    top_k: int,
    *,
    noise_logits: Tensor | None = None,
    mask: Tensor | None = None,
    training: bool = False,
    seed: Seed = None,
    first_token: int | None = None,
    ranks: Ranks | None = None,
) -> Tensor:
    """The loss of the gate `NoisyTopK`. Give it what `choose` had. Otherwise as `balance_loss`."""
    if training and seed is None:
        raise ValueError("hmoe: in training this loss repeats the gate's noise, so give both the same seed.")
    return _compute(
        describe("importance_and_load"),
        logits,
        top_k,
        mask,
        ranks,
        noise_logits=as_floats("noise_logits", noise_logits),
        seed=as_seed(seed) if training else None,
        first_token=first_token_of(first_token, ranks),
    )[0]
