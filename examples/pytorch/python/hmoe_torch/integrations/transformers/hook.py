"""The expert-parallel implementation that transformers knows as "hmoe"."""

import itertools
import socket
import weakref
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ...ops.dispatcher import Dispatcher
from ...ops.engine import Channel
from ...ops.exchange import Communicator, Exchange
from ...ops.groups import gather_objects
from ...ops.private import hidden_from_modes
from .experts_call import ExpertsCall
from .shared_batch import SharedBatch, explain
from .shared_call import SharedCalls

# With `fsdp_size`, transformers shards the three parts of their attention's `conv1d.weight` before it joins
# them, and raises nothing. A test in test_hook.py fails once transformers has mended that.
LOADED_WRONGLY = ("bailing_hybrid", "glm5_next", "kimi_linear")  # the folders in transformers.models


def _refuse_wrong_loading(experts: nn.Module, tp_mesh: DeviceMesh) -> None:
    folders = type(experts).__module__.split(".")
    if dist.get_world_size() > tp_mesh.size() and (
        kind := next((k for k in LOADED_WRONGLY if k in folders), None)
    ):
        raise ValueError(
            f"hmoe: with fsdp_size, transformers loads the attention's conv1d.weight of {kind} wrongly. "
            "Use tp_size with tp_plan={}, or load the whole model and call hmoe_torch.swap_moe_blocks."
        )


class _ModelState:
    """What the layers of one model share. It is built in the first call, which shows the tokens' form."""

    def __init__(self, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, options: dict[str, Any]) -> None:
        self._ep_group, self._tp_group = ep_mesh.get_group(), tp_mesh.get_group()
        self._path = options.get("path", "automatic")
        self._options = options | {"path": "automatic" if self._path == "shared" else self._path}
        self._dispatchers: dict[int, Dispatcher] = {}  # by the number of experts
        self._shared_batches: dict[torch.device, SharedBatch] = {}
        self._shared_calls: dict[Dispatcher, SharedCalls] = {}
        self.new_tag = itertools.count(1).__next__

    def dispatcher(self, experts: int, tokens: Tensor, ids: Tensor, weights: Tensor) -> Dispatcher:
        if experts not in self._dispatchers:
            with hidden_from_modes():
                # Ranks may finish loading minutes apart, which PyTorch's own deadline allows for.
                hosts = gather_objects(self._ep_group, socket.gethostname())
                options = self._options.copy()
                options.setdefault("summation", self._default_summation(hosts, tokens))
                # Experts that apply 16-bit weights round each product as the whole model does.
                rounds_products = options["summation"] == "by_choice" and weights.element_size() == 2
                self._dispatchers[experts] = Dispatcher(
                    weighting="expert" if rounds_products else "output",
                    experts=experts,
                    top_k=ids.shape[-1],
                    hidden=tokens.shape[-1],
                    dtype=tokens.dtype,
                    device=tokens.device,
                    group=self._ep_group,
                    **options,
                )
        return self._dispatchers[experts]

    def _default_summation(self, hosts: list[str], tokens: Tensor) -> str:
        """A 16-bit partial sum moves the logits by percents, and inside one node it saves little."""
        nodes = self._options.get("exchange", Exchange()).nodes or hosts
        return "by_choice" if len(set(nodes)) == 1 and tokens.element_size() == 2 else "by_node"

    def shared_calls(self, dispatcher: Dispatcher) -> SharedCalls | None:
        """For experts whose ranks all hold one batch. Fixed sizes would report a difference too late."""
        wanted = self._path in ("automatic", "shared") and dispatcher.sizing == "exact"
        if wanted and dispatcher not in self._shared_calls:
            self._shared_calls[dispatcher] = SharedCalls(dispatcher, forced=self._path == "shared")
        return self._shared_calls.get(dispatcher)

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


def _by_slices(call: ExpertsCall, batch: SharedBatch, *inputs: Tensor) -> Tensor:
    return batch.join_slices(call(*map(batch.own_slice, inputs)), inputs[0])


def implementation(hook: ModuleType, name: str, options: dict[str, Any]) -> type:
    # By the identity of the mesh, which transformers shares among a model's layers.
    models: weakref.WeakValueDictionary[int, _ModelState] = weakref.WeakValueDictionary()

    class HmoeEP(hook.EPImplementation):  # type: ignore[name-defined]
        def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
            super().__init__(experts, ep_mesh, tp_mesh)
            _refuse_wrong_loading(experts, tp_mesh)
            if options.get("path") == "shared" and not self.shares_batch:
                raise ValueError(
                    'hmoe: path="shared" needs one batch on all ranks of ep_size; set tp_size to it.'
                )
            self._model = models.setdefault(id(ep_mesh), _ModelState(ep_mesh, tp_mesh, options))
            self._tag = self._model.new_tag()
            self._experts = experts
            self._call: ExpertsCall | None = None
            self._shared: SharedCalls | None = None
            experts.hmoe_hook = self  # which a deep copy meets before the `forward` that transformers sets

        def __deepcopy__(self, memo: dict[int, Any]) -> "HmoeEP":
            """That `forward` is a closure, through which a copy would go on using the original's experts."""
            twin = memo[id(self._experts)]
            style = hook.EpDispatchExpertsParallel()
            twin.__dict__.update(num_experts=self.num_local_experts)
            style.install_forward(twin, self.ep_mesh, tp_mesh=self.tp_mesh, ep_implementation=name)
            memo[id(self._experts.forward)] = twin.__dict__["forward"]
            return twin.hmoe_hook

        @torch.compiler.disable
        def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if self._call is None:
                experts = self.num_local_experts * self.ep_mesh.size()
                dispatcher = self._model.dispatcher(experts, hidden_states, top_k_index, top_k_weights)
                self._call = ExpertsCall(self._experts, self.experts_forward, dispatcher)
                self._experts.hmoe_channel = Channel(dispatcher.engine, self._tag)
                self._shared = self._model.shared_calls(dispatcher) if self.shares_batch else None
            inputs = hidden_states, top_k_index, top_k_weights
            if (batch := self._model.shared_batch(hidden_states.device)) is None:
                return self._call(*inputs)
            by_slices = partial(_by_slices, self._call, batch)
            try:
                if self._shared is None:
                    return by_slices(*inputs)
                return self._shared.run(self._call, inputs, by_slices)
            except (RuntimeError, TimeoutError) as failure:
                explain(failure)
                raise

    return HmoeEP
