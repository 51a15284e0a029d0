"""Acts on another package's module once it is imported. Importing transformers here would cost seconds."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: importlib.abc.Loader, name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        actions = _finder.actions.pop(self._name, [])
        if not _finder.actions and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        for action in actions:
            action(module)


_finder = _Finder()


def after_import(name: str, action: Action) -> None:
    """Calls `action(module)` now if the module is imported, and otherwise as soon as it is.

    The action must not raise, since that would fail another package's import.
    """
    if (module := sys.modules.get(name)) is not None:
        return action(module)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder.actions.setdefault(name, []).append(action)
