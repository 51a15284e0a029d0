"""The library's gates. docs/routing.md gives their rules."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from .calls import Options


@dataclass(frozen=True)
class AnyGate(Options):
    arrays: ClassVar[tuple[str, ...]] = ()  # those of `choose` that it takes
    draws: ClassVar[bool] = False  # whether it draws random numbers in training
    reads_logits: ClassVar[bool] = True
    depends_on_layout: ClassVar[bool] = False  # so that it means nothing without `ranks`
    # The balance loss's formula, the name of a loss of its own, or None if it needs none.
    loss: ClassVar[str | None] = "all_choices"


@dataclass(frozen=True, kw_only=True)
class Gate(AnyGate):
    """The fields of `hmoe::gates::top_k`."""

    kind = "top_k"
    arrays = ("bias", "given_ids", "token_ids", "expert_scales")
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
DEEPSEEK_V4 = Gate(score="sqrt_softplus", renormalize=True, scale=1.5)
GEMMA4 = Gate(renormalize=True)
KOLIBRI1 = Gate(score="sigmoid", bias_on="logits")
LONGCAT_FLASH = Gate(scale=6.0, identity_experts=256)
ZAYA1 = Gate(skip_experts=1)


@dataclass(frozen=True)
class Balanced(AnyGate):
    """BASE layers' equal shares. It needs k = 1, and with `ranks`, the most tokens that any has."""

    kind, loss = "balanced", None
    max_tokens: int = 0


@dataclass(frozen=True)
class DenseToSparse(AnyGate):
    """Keeps the experts whose weight is above `threshold`, at most k."""

    kind, draws = "dense_to_sparse", True
    temperature: float = 1.0
    threshold: float = 0.001


@dataclass(frozen=True)
class ExpertChoice(AnyGate):
    """Each expert takes its best tokens; `factor` is the mean number of experts for a token."""

    kind, loss = "expert_choice", None
    factor: float = 1.0


@dataclass(frozen=True)
class GShard(AnyGate):
    """The top 2, of which the second may be dropped in training."""

    kind, draws, loss = "gshard", True, "first_choice"


@dataclass(frozen=True)
class Hash(AnyGate):
    """A hash of `token_ids`, or with `given_ids`, their rows of that table. Give each layer its own seed."""

    kind, arrays, reads_logits, loss = "hash", ("token_ids", "given_ids"), False, None
    seed: int = 0


@dataclass(frozen=True)
class KTop1(AnyGate):
    """The best of each of k equal groups."""

    kind = "k_top_1"


@dataclass(frozen=True)
class NoisyTopK(AnyGate):
    """In training, `noise_logits` set the spread of the noise on each logit."""

    kind, arrays, draws, loss = "noisy_top_k", ("noise_logits",), True, "importance_and_load"


@dataclass(frozen=True)
class Sam(AnyGate):
    """The top k of the best of `groups` equal groups."""

    kind, loss = "sam", "alignment"
    groups: int = 1


@dataclass(frozen=True)
class SparseMixer(AnyGate):
    """Phi-MoE's gate. It needs k = 2."""

    kind, draws = "sparsemixer", True
    jitter: float = 0.01


@dataclass(frozen=True)
class Swipe(AnyGate):
    """The top k, rerouted so that each rank receives as many rows as it sends."""

    kind, depends_on_layout, loss = "swipe", True, None


@dataclass(frozen=True)
class Switch(AnyGate):
    """The best expert. It needs k = 1."""

    kind, draws, loss = "switch_top_1", True, "first_choice"
    jitter: float = 0.0


@dataclass(frozen=True)
class TopologyAware(AnyGate):
    """The top 2, with at most `share` of the first choices leaving the node."""

    kind, depends_on_layout, loss = "topology_aware", True, "first_choice"
    share: float = 0.14


@dataclass(frozen=True)
class Zero(AnyGate):
    """Every choice is expert 0."""

    kind, reads_logits, loss = "zero", False, None
