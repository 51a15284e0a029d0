"""The expert-parallel implementation that transformers knows as "hmoe"."""

import itertools
import weakref
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ._dispatcher import Dispatcher
from ._exchange import Communicator, Exchange
from ._experts_call import ExpertsCall
from ._groups import gather_objects
from ._imports import after_import
from ._place import hidden_from_modes
from ._shared_batch import SharedBatch

_HOOK_MODULE = "transformers.distributed.expert_parallel"
_FROM_THE_MODEL = {"experts", "top_k", "hidden", "dtype", "device", "group"}


class _ModelState:
    """What the layers of one model share. It is built in the first call, which shows the tokens' form."""

    def __init__(self, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, options: dict[str, Any]) -> None:
        self._ep_group, self._tp_group = ep_mesh.get_group(), tp_mesh.get_group()
        self._options = options
        self._dispatchers: dict[int, Dispatcher] = {}  # by the number of experts
        self._shared_batches: dict[torch.device, SharedBatch] = {}
        self.new_tag = itertools.count(1).__next__

    def dispatcher(self, experts: int, tokens: Tensor, ids: Tensor) -> Dispatcher:
        if experts not in self._dispatchers:
            with hidden_from_modes():
                # Ranks may finish loading minutes apart, which PyTorch's own deadline allows for.
                gather_objects(self._ep_group, None)
                self._dispatchers[experts] = Dispatcher(
                    experts=experts,
                    top_k=ids.shape[-1],
                    hidden=tokens.shape[-1],
                    dtype=tokens.dtype,
                    device=tokens.device,
                    group=self._ep_group,
                    **self._options,
                )
        return self._dispatchers[experts]

    def shared_batch(self, device: torch.device) -> SharedBatch | None:
        if self._tp_group.size() > 1 and device not in self._shared_batches:
            exchange = self._options.get("exchange", Exchange())
            if exchange.nodes:
                places = [
                    dist.get_group_rank(self._ep_group, r)
                    for r in dist.get_process_group_ranks(self._tp_group)
                ]
                exchange = replace(exchange, nodes=[exchange.nodes[place] for place in places])
            with hidden_from_modes():
                self._shared_batches[device] = SharedBatch(Communicator(self._tp_group, device, exchange))
        return self._shared_batches.get(device)


def _implementation(hook: ModuleType, name: str, options: dict[str, Any]) -> type:
    # By the identity of the mesh, which transformers shares among a model's layers.
    models: weakref.WeakValueDictionary[int, _ModelState] = weakref.WeakValueDictionary()

    class HmoeEP(hook.EPImplementation):  # type: ignore[name-defined]
        def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
            super().__init__(experts, ep_mesh, tp_mesh)
            self._model = models.setdefault(id(ep_mesh), _ModelState(ep_mesh, tp_mesh, options))
            self._tag = self._model.new_tag()
            self._experts = experts
            self._call: ExpertsCall | None = None
            experts._hmoe_hook = self  # which a deep copy meets before the `forward` that transformers sets

        def __deepcopy__(self, memo: dict[int, Any]) -> "HmoeEP":
            """That `forward` is a closure, through which a copy would go on using the original's experts."""
            twin = memo[id(self._experts)]
            style = hook.EpDispatchExpertsParallel()
            twin.__dict__.update(num_experts=self.num_local_experts)
            style.install_forward(twin, self.ep_mesh, tp_mesh=self.tp_mesh, ep_implementation=name)
            memo[id(self._experts.forward)] = twin.__dict__["forward"]
            return twin._hmoe_hook

        @torch.compiler.disable
        def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if self._call is None:
                experts = self.num_local_experts * self.ep_mesh.size()
                dispatcher = self._model.dispatcher(experts, hidden_states, top_k_index)
                self._call = ExpertsCall(self._experts, self.experts_forward, dispatcher, self._tag)
            inputs = hidden_states, top_k_index, top_k_weights
            if (shared := self._model.shared_batch(hidden_states.device)) is None:
                return self._call(*inputs)
            mine = self._call(*map(shared.own_slice, inputs))
            return shared.join_slices(mine, hidden_states)

    return HmoeEP


def register_ep_implementation(name: str = "hmoe", **options: Any) -> None:
    """Makes `ep_implementation=name` use a `Dispatcher` with these options, for models loaded from now on.

    Importing the package registers "hmoe" with none. It does not import transformers.
    """
    if unknown := options.keys() - (Dispatcher.__dataclass_fields__.keys() - _FROM_THE_MODEL):
        raise ValueError(f"hmoe: {', '.join(sorted(unknown))} is not an option that the hook can set.")

    def register(hook: ModuleType) -> None:
        if hasattr(hook, "EPImplementation"):  # older versions have no hook
            hook.EPImplementationInterface.register(name, _implementation(hook, name, options))

    after_import(_HOOK_MODULE, register)
