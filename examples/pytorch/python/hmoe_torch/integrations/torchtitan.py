"""A token dispatcher for torchtitan: `--override.imports hmoe_torch.integrations.torchtitan.use_hmoe`."""

# ruff: noqa: E402 (another version of torchtitan may lack the names that are imported)
from importlib.metadata import version

import torch

from .plugins import TRAINING_TIMEOUT, layer_channel, refuse, require_version

require_version("torchtitan", version("torchtitan"), "0.3")
if torch.__version__ < "2.16.0.dev0":  # before that, checkpoints cannot keep an exchange's result
    raise RuntimeError(
        f"hmoe: the plug-in needs PyTorch 2.16 or newer, but {torch.__version__} is installed."
    )

from dataclasses import dataclass, field
from typing import Any

import spmd_types
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.models.common.token_dispatcher import (
    AllToAllTokenDispatcher,
    BaseEPTokenDispatcher,
    LocalTokenDispatcher,
)

from ..ops.combine import combine
from ..ops.dispatch import Routed, dispatch_routed
from ..ops.exchange import Exchange
from ..ops.placement import Placement


class HmoeTokenDispatcher(BaseEPTokenDispatcher):
    """Without expert parallelism it leaves the tokens to torchtitan, as torchtitan's own does."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        exchange: dict[str, Any] = field(default_factory=dict)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.exchange = Exchange(**{"timeout": TRAINING_TIMEOUT} | config.exchange)

    def init_buffer(self) -> None:
        if self.ep_mesh is None:
            return
        refuse(
            "torchtitan",
            {"experts that the ranks cannot share evenly": self.num_experts % self.ep_mesh.size()},
        )
        # torchtitan does not say how wide the tokens are, or of what dtype. The first call does.
        self.channel = layer_channel(
            self.ep_mesh.get_group(),
            Placement.even(self.num_experts, self.ep_mesh.size()),
            top_k=self.top_k,
            hidden=1,
            device=self.ep_mesh.device_type,
            exchange=self.exchange,
        )

    def dispatch(self, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Any]:
        if self.ep_mesh is None:
            return LocalTokenDispatcher.dispatch(self, x, scores, ids, counts)
        refuse("torchtitan", {"--debug.spmd_typechecking": spmd_types.is_type_checking()})
        plan, rows = dispatch_routed(Routed(self.channel, ids, scores), "direct", x)
        return rows, plan.counts, plan

    def combine(self, rows: Tensor, plan: Any, x: Tensor) -> Tensor:
        if self.ep_mesh is None:
            return LocalTokenDispatcher.combine(self, rows, plan, x)
        return combine(plan, rows)


# It claims every kind of dispatcher, since torchtitan would pass over an unclaimed one with no error.
@override(target=LocalTokenDispatcher.Config, description="hmoe takes the tokens to their experts")
def use_hmoe(config: Any, **exchange: Any) -> HmoeTokenDispatcher.Config:
    """The keywords are the fields of `Exchange`."""
    kind = type(config)
    refuse(
        "torchtitan", {f"a model built for {kind.__qualname__}": kind is not AllToAllTokenDispatcher.Config}
    )
    return derive(config, HmoeTokenDispatcher.Config, exchange=exchange)
