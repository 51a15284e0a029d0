"""The one way in which this package reads names that PyTorch and transformers do not promise to keep."""

import functools
import importlib
from typing import Any

_MISSING = object()


def member(owner: object, name: str, feature: str) -> Any:
    """Raises if the name is gone, since a default would give wrong results with no error."""
    if (found := getattr(owner, name, _MISSING)) is _MISSING:
        raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", feature)
    return found


@functools.cache
def global_name(module: str, name: str, feature: str) -> Any:
    """Call it where the feature is used, so that the rest of the package works without the name."""
    try:
        return member(importlib.import_module(module), name, feature)
    except ImportError as failure:
        raise _missing(module, feature) from failure


def _missing(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"hmoe: {feature} needs {name}, which the installed version lacks. "
        "Install the versions that docs/pytorch.md names."
    )


def hidden_from_modes() -> Any:
    """For work that a checkpointed function does only once, which selective checkpointing forbids."""
    return global_name("torch._C", "_DisableTorchDispatch", "this layer")()
