"""What the plug-ins for vLLM, torchtitan and Megatron-Core have in common."""

import dataclasses
import functools
from typing import Any

import torch.distributed as dist

from ..ops.dispatcher import Dispatcher
from ..ops.engine import Channel
from ..ops.exchange import Exchange
from ..ops.placement import Placement

# PyTorch's own deadline for NCCL. One rank may compile, load or save for minutes while the others wait.
TRAINING_TIMEOUT = 600.0


def require_version(framework: str, installed: str, series: str) -> None:
    """The hooks are not stable interfaces, so another series could give wrong results with no error."""
    if installed.split(".")[:2] != series.split("."):
        raise RuntimeError(f"hmoe: the plug-in needs {framework} {series}, but {installed} is installed.")


def refuse(framework: str, settings: dict[str, object]) -> None:
    """Raises if any of the settings is on."""
    if found := [name for name, on in settings.items() if on]:
        raise ValueError(f"hmoe: the {framework} plug-in does not support {', or '.join(found)}.")


@functools.cache
def _dispatcher(group: dist.ProcessGroup, placement: Placement, **options: Any) -> Dispatcher:
    dispatcher = Dispatcher(group=group, experts=placement.experts, **options)
    dispatcher.set_placement(placement)
    return dispatcher


def layer_channel(
    group: dist.ProcessGroup, placement: Placement, exchange: Exchange, **options: Any
) -> Channel:
    """For one more layer. Layers with equal arguments share a `Dispatcher`, and so its memory. Collective."""
    hashable = dataclasses.replace(exchange, nodes=tuple(exchange.nodes))
    engine = _dispatcher(group, placement, exchange=hashable, **options).engine
    return Channel(engine, engine.new_tag())
