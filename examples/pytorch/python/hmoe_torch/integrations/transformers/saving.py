"""Makes `save_pretrained` and the `Trainer`'s checkpoints hold all ranks' experts.

Both write what rank 0 has, so the ranks gather first. A model with no split experts is passed straight on.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from ...nn.saving import gather, split_engines
from ...nn.shard import ExpertShard
from ...ops.groups import with_gloo
from ...ops.private import member
from ..imports import after_import

# The Trainer resumes by parameter name, and only warns when a file has the publisher's names for the experts.
_for_resuming = contextvars.ContextVar("for_resuming", default=False)


@functools.cache
def install() -> None:
    after_import("transformers.modeling_utils", _extend_models)
    after_import("transformers.trainer", extend_trainer)


def _extend(
    owner: type, name: str, around: Callable[[Callable[..., Any], inspect.BoundArguments], Any]
) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def extended(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        return around(lambda: original(*call.args, **call.kwargs), call)

    setattr(owner, name, extended)


def _extend_models(module: ModuleType) -> None:
    _extend(module.PreTrainedModel, "save_pretrained", _save_pretrained)


def extend_trainer(module: ModuleType) -> None:
    extensions = {
        "_save_checkpoint": _save_checkpoint,
        "_save": _save_model,
        "_save_optimizer_and_scheduler": _save_optimizer,
    }
    if not (missing := [name for name in extensions if not hasattr(module.Trainer, name)]):
        for name, around in extensions.items():
            _extend(module.Trainer, name, around)
        return

    def refuse_split_models(run: Callable[[], Any], call: inspect.BoundArguments) -> Any:
        if split_engines(call.arguments["self"].model):
            member(module.Trainer, missing[0], "a Trainer with split experts")
        return run()

    for name in ("train", "save_model"):
        _extend(module.Trainer, name, refuse_split_models)


@contextlib.contextmanager
def _then_together(model: nn.Module) -> Iterator[None]:
    """The others wait for the writer, who may take longer than a layer's deadline."""
    try:
        yield
    finally:
        for engine in split_engines(model):
            dist.barrier(with_gloo(engine.group))


def _with_whole_state(
    save: Callable[[], Any], call: inspect.BoundArguments, model: nn.Module, writes: bool
) -> Any:
    if not split_engines(model):
        return save()
    state = call.arguments.get("state_dict")
    if state is None:
        state = model.state_dict()
    if not any(isinstance(value, ExpertShard) for value in state.values()):
        return save()
    if getattr(model, "peft_config", None):  # then only the adapters are written
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        state = {name: t for name, t in state.items() if not (name in frozen and isinstance(t, ExpertShard))}
    call.arguments["state_dict"] = gather(model, state, keep=writes)
    with _then_together(model):
        return save() if writes else None


def _save_pretrained(save: Callable[[], Any], call: inspect.BoundArguments) -> Any:
    if _for_resuming.get():
        call.arguments["save_original_format"] = False
    writes = not dist.is_initialized() or dist.get_rank() == 0  # as transformers has it
    return _with_whole_state(save, call, call.arguments["self"], writes)


def _save_checkpoint(save: Callable[[], Any], call: inspect.BoundArguments) -> Any:
    before = _for_resuming.set(bool(split_engines(call.arguments["self"].model)))
    try:
        return save()
    finally:
        _for_resuming.reset(before)


def _save_model(save: Callable[[], Any], call: inspect.BoundArguments) -> Any:
    trainer = call.arguments["self"]
    return _with_whole_state(save, call, trainer.model, trainer.args.should_save)


def _save_optimizer(save: Callable[[], Any], call: inspect.BoundArguments) -> Any:
    trainer = call.arguments["self"]
    if not split_engines(trainer.model) or trainer.is_fsdp_enabled:  # which saves from every rank
        return save()
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside accelerate's wrapper
    whole = gather(trainer.model, optimizer.state_dict(), keep=trainer.args.should_save)
    with _then_together(trainer.model), optimizer.register_state_dict_post_hook(lambda *_: whole):
        return save()
