"""What is kept about a module that holds one rank's experts."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..ops.engine import Engine, live_engines
from ..ops.handles import handle_for
from ..ops.placement import Layout
from .averaging import Wrappers, hide_from_fully_shard
from .samples import ExpertSamples, sample_experts
from .split_tensor import SplitTensor, keep_rows

_ATTRIBUTE = "hmoe_held"
_CONTAINERS = (nn.Module, nn.ParameterList, nn.ParameterDict)

live_held: weakref.WeakSet["HeldExperts"] = weakref.WeakSet()


class HeldExperts:
    """`common` names the module's tensors that all experts use, and which are the same on every rank.

    If all other parameters have a row for each expert, they become `SplitTensor`s. Otherwise they stay plain,
    and each is this rank's own.
    """

    def __init__(self, module: nn.Module, common: Sequence[str] = ()) -> None:
        state = {"module": module, "common": tuple(common), "engine": None, "layout": None}
        self.__setstate__(state | {"split_names": set(), "earlier_samples": {}, "whole_samples": {}})
        vars(module)[_ATTRIBUTE] = self
        hide_from_fully_shard(module, True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is under no wrapper until it is wrapped."""
        kept = "module", "common", "engine", "layout", "split_names", "earlier_samples", "whole_samples"
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module: nn.Module = state["module"]
        self.common: tuple[str, ...] = state["common"]
        self.engine: Engine | None = state["engine"]
        self.layout: Layout | None = state["layout"]  # of the plain tensors, which cannot say so themselves
        self.split_names: set[str] = state["split_names"]  # of those that have had a row for each expert
        self.earlier_samples: ExpertSamples = state["earlier_samples"]
        self.whole_samples: ExpertSamples = state["whole_samples"]
        self.wrappers = Wrappers(self.module)
        self.handle = handle_for(self, owns=False)
        self.marked: dict[int, Tensor] = {}  # the plain parameters whose gradients get a mark, by identity
        self.loads_labelled = True
        self.training_calls = 0
        # The last of each class that has stepped the plain parameters, by the class's name.
        self.optimizers: weakref.WeakValueDictionary[str, Optimizer] = weakref.WeakValueDictionary()
        self.has_shadows = False  # whether their layer may give them any
        live_held.add(self)

    def bind(self, engine: Engine) -> None:
        """Takes plain tensors to be those of the engine's present placement."""
        if engine is self.engine:
            return
        self.engine, self.layout = engine, engine.layout
        for tensor in self.tensors().values():
            if isinstance(tensor, SplitTensor) and _same_rows(tensor.expert_layout, engine.layout):
                tensor.expert_layout = engine.layout
        if engine.size > 1 or not engine.layout.is_even:
            self.split_rows()
        hide_from_fully_shard(self.module, engine.size > 1)
        self.earlier_samples = self.sample() if engine.size > 1 else {}

    def split_rows(self) -> None:
        assert self.layout is not None
        for tensor in self.tensors().values() if self.is_stacked() else ():
            if not isinstance(tensor, SplitTensor) and tensor.shape[:1] == (len(self.layout.experts),):
                keep_rows(tensor, self.layout, lambda rows: rows)
        self.split_names = {name for name, each in self.tensors().items() if isinstance(each, SplitTensor)}

    def retire(self) -> None:
        """A module around this one has taken over."""
        del vars(self.module)[_ATTRIBUTE]
        live_held.discard(self)

    def find_engine(self) -> Engine | None:
        """Experts outside a layer meet their dispatcher in their first call, but may be saved before it."""
        if self.engine is None:
            count = len(next(self.module.parameters()))
            fitting = {(e.group, e.layout.total): e for e in live_engines if len(e.layout.experts) == count}
            if len(fitting) > 1:
                raise ValueError(
                    f"hmoe: several dispatchers give this rank {count} experts, so it is unclear which "
                    f"experts {type(self.module).__name__} holds. Give it dispatcher=..., or put it in an "
                    "MoE."
                )
            for engine in fitting.values():
                self.bind(engine)
        return self.engine

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks over which the experts are split; None if this one has them all."""
        engine = self.find_engine()
        return engine.group if engine is not None and engine.size > 1 else None

    def tensors(self) -> dict[str, Tensor]:
        """Those that differ from rank to rank, by name."""
        named = (
            *self.module.named_parameters(remove_duplicate=False),
            *self.module.named_buffers(remove_duplicate=False),
        )
        return {name: t for name, t in named if name not in self.common and not isinstance(t, DTensor)}

    def parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if isinstance(tensor, nn.Parameter)}

    def is_stacked(self) -> bool:
        """Whether every parameter has a row for each expert. A stock layer is a single expert's."""
        assert self.layout is not None
        for name, parameter in self.parameters().items():
            owner = type(self.module.get_submodule(name.rpartition(".")[0]))
            stock = owner.__module__.startswith("torch.nn.modules") and owner not in _CONTAINERS
            rows = parameter.shape[:1] == (len(self.layout.experts),) and not stock
            if not (rows or isinstance(parameter, SplitTensor)):
                return False
        return True

    def require(self, layout: Layout) -> None:
        """Raises unless the module holds the experts that the layout gives this rank."""
        tensors = self.tensors()
        sizes = [tensor.numel() for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
        if layout.experts and sizes and not any(sizes):
            raise ValueError(
                "hmoe: the experts' parameters are empty, so some tool has shared them out among the ranks "
                "as if they were replicated. Keep hmoe_torch.expert_parameters(model) out of it."
            )
        for name, tensor in tensors.items():
            own = tensor.expert_layout if isinstance(tensor, SplitTensor) else self.layout
            if own is not None and not own.matches(layout):
                raise ValueError(
                    f"hmoe: the dispatcher gives this rank the rows of experts {list(layout.experts)}, but "
                    f"{name} is laid out for another placement, with experts {list(own.experts)} here. "
                    "Change the placement with hmoe_torch.place_experts(model, table), which moves the "
                    "weights too."
                )
            is_replaced = name in self.split_names and not isinstance(tensor, SplitTensor)
            if is_replaced and tensor.shape[:1] != (len(layout.experts),):
                raise ValueError(
                    f"hmoe: the experts' {name} has been replaced by a plain tensor of shape "
                    f"{list(tensor.shape)}, but this rank holds experts {list(layout.experts)}. Give the "
                    "whole model's tensor to load_state_dict, or to the parameter's copy_."
                )

    def optimizer_numbers(self) -> dict[str, float]:
        """Those that the plain parameters' groups hold, such as a step size that the optimizer estimates."""
        if not self.optimizers:
            return {}
        names, numbers = {id(parameter): name for name, parameter in self.parameters().items()}, {}
        for kind, optimizer in self.optimizers.items():
            for group in optimizer.param_groups:
                first = next((names[id(each)] for each in group["params"] if id(each) in names), None)
                for key, value in group.items() if first else ():
                    if isinstance(value, float):
                        numbers[f"{kind}'s {key} for the experts' {first}"] = value
        return numbers

    def sample(self) -> ExpertSamples:
        assert self.layout is not None
        return sample_experts(self.parameters(), len(self.layout.experts), self.is_stacked())


def _same_rows(first: Layout, second: Layout) -> bool:
    return first.total == second.total and first.experts == second.experts


def held_by(module: nn.Module) -> HeldExperts | None:
    return module.__dict__.get(_ATTRIBUTE)


def held_within(model: nn.Module) -> Iterator[HeldExperts]:
    return (held for module in model.modules() if (held := held_by(module)) is not None)


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those whose gradients already cover every rank's tokens, and so must not be summed over the ranks."""
    return [parameter for held in held_within(model) for parameter in held.module.parameters()]
