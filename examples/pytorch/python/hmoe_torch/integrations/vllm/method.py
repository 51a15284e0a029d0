"""Importing this puts hmoe around the unquantised experts of every MoE layer that vLLM builds afterwards."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.unquantized import (
    UnquantizedMoeBackend,
    backend_to_kernel_cls,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op

from ..plugins import refuse
from .movers import ByChoice, ByToken

logger = init_logger("vllm.hmoe")  # vLLM prints only the loggers under its own


def _uses_hmoe(moe: Any) -> bool:
    """A GPU's kernel picks its own experts' rows, so it needs hmoe only if the ranks' tokens differ."""
    return moe.use_ep and (current_platform.is_cpu() or moe.moe_parallel_config.use_all2all_kernels)


@UnquantizedFusedMoEMethod.register_oot
class HmoeMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        if _uses_hmoe(moe) and current_platform.is_cuda():  # vLLM might choose a kernel that routes by itself
            self.unquantized_backend = UnquantizedMoeBackend.TRITON
            (self.experts_cls,) = backend_to_kernel_cls(self.unquantized_backend)
        parallel = get_current_vllm_config().parallel_config
        self.timeout = (parallel.cpu_distributed_timeout or dist.default_pg_timeout).total_seconds()

    def _init_moe_kernel(self, layer: Any) -> None:
        super()._init_moe_kernel(layer)
        if not _uses_hmoe(self.moe):
            return
        ranks = get_ep_group() if self.moe.is_sequence_parallel else get_dp_group()
        if current_platform.is_cpu():
            mover: Any = ByChoice(self.moe, layer.expert_map, ranks.cpu_group, self.timeout)
        else:
            mover = ByToken(self.moe, layer.expert_map, ranks.device_group, self.timeout)
        self.moe_kernel: Any = FusedMoEKernel(mover, self.moe_kernel.fused_experts)
        logger.info_once("hmoe takes the tokens to the experts of %d ranks.", self.moe.ep_size)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
    ) -> Tensor:
        # On CPUs vLLM compiles this call, and its kernel's wrapper branches on the number of rows.
        if _uses_hmoe(self.moe) and torch.compiler.is_compiling():
            return torch.ops.vllm.hmoe_experts(x, topk_weights, topk_ids, layer.layer_name)
        return super().apply(layer, x, topk_weights, topk_ids, *shared, **named)


def _experts(x: Tensor, weights: Tensor, ids: Tensor, layer_name: str) -> Tensor:
    layer = get_forward_context().no_compile_layers[layer_name].routed_experts
    return layer.quant_method.forward_native(layer, x.contiguous(), weights, ids, None, None)


def check_layer(runner: Any) -> None:
    moe, experts, config = runner.moe_config, runner.routed_experts, get_current_vllm_config()
    parallel = config.parallel_config
    if not moe.use_ep:
        if moe.tp_size > 1:
            raise ValueError("hmoe: HMOE_VLLM=1 needs --enable-expert-parallel.")
        return
    on_gpu = current_platform.is_cuda() and _uses_hmoe(moe)
    method, graphs = type(experts.quant_method), config.compilation_config.cudagraph_mode
    unsupported = {
        f"the device {current_platform.device_name}": not (
            current_platform.is_cpu() or current_platform.is_cuda()
        ),
        f"quantised experts, as with {method.__name__}": method is not HmoeMethod,
        f"a model that runs its layers through {type(runner).__name__}": type(runner) is not MoERunner,
        "a layer that is split over ranks of its own choosing": moe.ep_size != get_ep_group().world_size,
        "fewer experts than ranks": moe.num_experts < moe.ep_size,
        "shared experts among the routed ones": len(experts.expert_map) != moe.num_experts,
        f"--all2all-backend {parallel.all2all_backend}": parallel.all2all_backend
        != "allgather_reducescatter",
        f"--moe-backend {moe.moe_backend}": on_gpu and moe.moe_backend not in ("auto", "triton"),
        "--enable-eplb": parallel.enable_eplb,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--enable-lora": moe.is_lora_enabled,
        # It would discard hmoe's tables and buffers along with the weights, and restore only the weights.
        "--enable-sleep-mode": _uses_hmoe(moe)
        and config.model_config
        and config.model_config.enable_sleep_mode,
        "--prefill-context-parallel-size": moe.pcp_size > 1,
        "CUDA graphs (pass -cc.cudagraph_mode=NONE)": on_gpu and graphs != CUDAGraphMode.NONE,
    }
    refuse("vLLM", unsupported)


def _check_every_layer() -> None:
    """vLLM's registry replaces a class by its exact name, so it misses subclasses and other methods."""
    construct = MoERunner.__init__

    @functools.wraps(construct)
    def construct_and_check(runner: Any, *arguments: Any, **named: Any) -> None:
        construct(runner, *arguments, **named)
        check_layer(runner)

    MoERunner.__init__ = construct_and_check


direct_register_custom_op("hmoe_experts", _experts, fake_impl=lambda x, *_: x.new_empty(x.shape))
_check_every_layer()
