"""Shows a module of experts plain tensors of this rank's rows, for as long as its `forward` runs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ..ops.private import global_name, member
from .arguments import map_tensors
from .shard import own_rows
from .split_operands import first_split
from .split_tensor import SplitTensor, local_rows, split_like

# Takes the names of the tensors that need a gradient, and their plain values; gives what to use for those.
Intercept = Callable[[Sequence[str], Sequence[Tensor]], Sequence[Tensor]]
# Takes the plain values of all split tensors; gives them with a row for each shadow too.
Widen = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_FEATURE = "running split experts"


def with_local_view(
    experts: nn.Module,
    intercept: Intercept,
    forward: Callable[[], Any],
    only_split: bool = False,
    widen: Widen | None = None,
) -> tuple[Any, list[Tensor]]:
    """Gives `forward()`, and those of the tensors it was shown that need a gradient."""

    def run() -> tuple[Any, list[Tensor]]:
        with _unseen_by_checkpoints() if only_split and _is_eager_training() else nullcontext():
            view = _LocalView(experts, intercept if torch.is_grad_enabled() else None, only_split, widen)
        try:
            output = forward()
            view.require_unwritten()
            return output, view.trained
        finally:
            view.close()

    if not torch.compiler.is_compiling():
        return run()
    # In a checkpointed function, the compiler refuses even a change to a module that is undone.
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked

    return unchecked(run)


def is_viewed(module: nn.Module) -> bool:
    """Whether a view has already made its split tensors plain."""
    return not any(
        isinstance(tensor, SplitTensor) and not isinstance(owner, parametrize.ParametrizationList)
        for _, owner, *_, tensor in _tensors_of(module)
    )


def _is_eager_training() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _unseen_by_checkpoints() -> Any:
    """A view of a submodule has work only in a recomputation, and a selective one may add no operation."""
    return global_name("torch.utils._python_dispatch", "_disable_current_modes", _FEATURE)()


class _LocalView:
    """Changes the module when it is made, until `close`. A view inside another finds nothing to change."""

    def __init__(
        self, experts: nn.Module, intercept: Intercept | None, only_split: bool, widen: Widen | None
    ) -> None:
        self._replaced: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._by_expert: list[tuple[dict[str, Any], str]] = []  # where the values with a row for each are
        self._widened: list[tuple[dict[str, Any], str, Tensor, int]] = []
        self._parametrized: list[tuple[nn.Module, type, list[str]]] = []
        found = [each for each in _tensors_of(experts) if not only_split or isinstance(each[-1], SplitTensor)]
        values = [_plain(tensor) for *_, tensor in found]
        trained = [i for i, value in enumerate(values) if intercept is not None and value.requires_grad]
        if intercept is not None and trained:
            intercepted = intercept([found[i][0] for i in trained], [values[i] for i in trained])
            for i, value in zip(trained, intercepted, strict=True):
                values[i] = value
        self.trained = [values[i] for i in trained]
        for (_, owner, table, key, tensor), value in zip(found, values, strict=True):
            if isinstance(owner, parametrize.ParametrizationList) and isinstance(tensor, SplitTensor):
                value = split_like(value, tensor.detach()) if value.requires_grad else tensor
            elif isinstance(tensor, SplitTensor):
                self._by_expert.append((table, key))
            if value is not tensor:
                self._replaced.append((table, key, tensor, value))
                table[key] = value
        try:
            for module in experts.modules():
                if parametrize.is_parametrized(module):
                    self._evaluate(module)
            if widen is not None:
                # Only tensors that are made outside inference mode count their writes.
                with torch.inference_mode(False), torch.set_grad_enabled(intercept is not None):
                    self._widen(widen)
        except BaseException:
            self.close()
            raise

    def require_unwritten(self) -> None:
        for table, key, value, writes in self._widened:
            if table[key] is not value or _writes_to(value) != writes:
                table[key] = value  # so that `close` restores it
                raise ValueError(
                    f"hmoe: the experts changed their {key} while they had shadows, whose changes "
                    "would be lost. Update it outside the experts, or turn shadows off."
                )

    def close(self) -> None:
        for table, key, tensor, value in reversed(self._replaced):
            if table[key] is value:  # unless the experts have assigned a buffer anew
                table[key] = tensor
        for module, kind, names in self._parametrized:
            module.__class__ = kind
            for name in names:
                del vars(module)[name]

    def _widen(self, widen: Widen) -> None:
        own = [table[key] for table, key in self._by_expert]
        for (table, key), before, value in zip(self._by_expert, own, widen(own), strict=True):
            self._replaced.append((table, key, before, value))
            table[key] = value
            self._widened.append((table, key, value, _writes_to(value)))
            self.trained += [value] if value.requires_grad else []

    def _evaluate(self, module: nn.Module) -> None:
        """A parametrization, such as a LoRA adapter, is written for the whole model's tensor."""
        with _OwnShare():
            values = {name: compute() for name, compute in module.parametrizations.items()}
        plain = {name: _plain(value) for name, value in values.items()}
        self.trained += [value for value in plain.values() if value.requires_grad]
        self._parametrized.append((module, type(module), list(plain)))
        module.__class__ = parametrize.type_before_parametrizations(module)
        vars(module).update(plain)
        self._by_expert += [
            (vars(module), n) for n, value in values.items() if isinstance(value, SplitTensor)
        ]


def _tensors_of(experts: nn.Module) -> list[tuple[str, nn.Module, dict[str, Any], str, Tensor]]:
    return [
        (f"{path}.{key}" if path else key, module, table, key, tensor)
        for path, module in experts.named_modules()
        for table in (member(module, "_parameters", _FEATURE), member(module, "_buffers", _FEATURE))
        for key, tensor in table.items()
        if tensor is not None
    ]


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else member(tensor, "_version", _FEATURE)


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, SplitTensor):
        return tensor
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and tensor.requires_grad):
        return local_rows(tensor)
    return tensor.local_rows


class _OwnShare(TorchFunctionMode):
    """Gives a replicated tensor that meets a split one the gradient from this rank's experts alone.

    Like any other replicated parameter's, that gradient is then summed or averaged over the ranks.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (split := first_split(args, kwargs)) is not None and torch.is_grad_enabled():
            args, kwargs = map_tensors(lambda each: _shared_out(each, split), (args, kwargs))
        return function(*args, **(kwargs or {}))


def _shared_out(tensor: Tensor, split: SplitTensor) -> Tensor:
    if isinstance(tensor, SplitTensor) or not tensor.requires_grad:
        return tensor
    whole = tensor[(None,) * (split.dim() - tensor.dim())]
    return split_like(
        own_rows(whole.expand(len(split), *whole.shape[1:]), split.expert_layout), split.detach()
    )
