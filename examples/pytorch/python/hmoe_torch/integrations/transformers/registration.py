"""Gives transformers the name "hmoe", without importing it."""

from dataclasses import fields
from types import ModuleType
from typing import Any

from ...ops.dispatcher import PATHS, Dispatcher
from ..imports import after_import

_HOOK_MODULE = "transformers.distributed.expert_parallel"
_FROM_THE_MODEL = {"experts", "top_k", "hidden", "dtype", "device", "group", "weighting"}


def register_ep_implementation(name: str = "hmoe", **options: Any) -> None:
    """Makes `ep_implementation=name` use a `Dispatcher` with these options, for models loaded from now on.

    Importing the package registers "hmoe" with none. It does not import transformers. Here `path` may also
    be "shared", which takes `dispatch_shared` for batches of any length, and in training too.
    """
    if unknown := options.keys() - ({field.name for field in fields(Dispatcher)} - _FROM_THE_MODEL):
        raise ValueError(f"hmoe: {', '.join(sorted(unknown))} is not an option that the hook can set.")
    if (path := options.get("path", "automatic")) not in (*PATHS, "shared"):
        raise ValueError(f"hmoe: path is {path!r}; it must be one of {', '.join(PATHS)}, shared.")
    if path == "shared" and options.get("sizing") == "fixed":
        raise ValueError('hmoe: path="shared" needs exact sizes, to check in time that the batch is shared.')

    def register(hook: ModuleType) -> None:
        # A version without these refuses the name itself, when a model asks for it.
        if hasattr(hook, "EPImplementation") and hasattr(hook, "EPImplementationInterface"):
            from .hook import implementation

            hook.EPImplementationInterface.register(name, implementation(hook, name, options))

    after_import(_HOOK_MODULE, register)
