"""torchtitan's own trainer and command line, with stand-ins for its GPU and its data.

Rank 0 prints a line of JSON for each step. The configurations are `small`, which is torchtitan's
`qwen3_moe_debug` with short sequences, and `tiny`.
"""

import json
import time
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1),
    memory_stats=lambda _: {},
    **dict.fromkeys(
        ["set_device", "current_device", "reset_peak_memory_stats", "empty_cache", "synchronize"],
        lambda *_: 0,
    ),
)

# ruff: noqa: E402 (these modules copy the names above)
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import ConfigManager
from torchtitan.models import qwen3
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

from hmoe_torch.ops.engine import Engine

WORDS = 64  # few, so that 20 steps teach the model something


class Counting(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, seq_len, local_batch_size, **_):
        self.random, self.rows, self.length = (
            torch.Generator().manual_seed(dp_rank),
            local_batch_size,
            seq_len,
        )

    def __iter__(self):
        places = torch.arange(self.length + 1).repeat(self.rows, 1)
        while True:
            words = (torch.randint(WORDS, (self.rows, 1), generator=self.random) + places) % WORDS
            yield {"input": words[:, :-1].clone(), "positions": places[:, :-1].clone()}, words[:, 1:].clone()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class NoTokenizer:
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        def build(self, **_):
            return None


def small(layers=None):
    config = qwen3_moe_debug()
    model = config.model_spec.model
    model.layers = layers or model.layers
    for layer in model.layers:  # FlexAttention has no backward pass on CPUs
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.dataloader, config.tokenizer = Counting.Config(), NoTokenizer.Config()
    config.training.seq_len, config.training.local_batch_size, config.training.steps = 64, 2, 20
    config.training.disable_cuda_graphs = True
    config.debug.seed = 0
    return config


def tiny():
    usual = qwen3_moe_debug().model_spec.model
    sizes = {"n_layers": 2, "n_heads": 2, "n_kv_heads": 2, "moe_hidden_dim": 64, "num_experts": 8, "top_k": 2}
    rope = usual.layers[0].attention.rope
    backends = {"attn_backend": "flex", "moe_comm_backend": "standard"}
    return small(
        qwen3._build_qwen3_moe_layers(dim=usual.dim, head_dim=rope.dim, rope=rope, **sizes, **backends)
    )


@torch.no_grad()
def draw_whole_weights(model):
    """On CPUs all ranks draw the same numbers, so their experts would be equal and their scores tied."""
    random = torch.Generator().manual_seed(0)
    for weights in model.parameters():
        if weights.dim() > 1:
            whole = 0.02 * torch.randn(weights.shape, generator=random)
            weights.copy_(
                distribute_tensor(whole, weights.device_mesh, weights.placements, src_data_rank=None)
            )


def main():
    config = ConfigManager().parse_args()
    if config.training.mixed_precision_param == "float32" and not config.compile.enable:
        torch.Tensor.bfloat16 = lambda tensor: tensor  # or else the experts would still round to it
    trainer = config.build()
    for part in trainer.model_parts:
        draw_whole_weights(part)
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum
    dispatches, start, last = [], Engine.start, [time.perf_counter()]
    Engine.start = lambda *arguments: dispatches.append(1) or start(*arguments)

    def log(step, loss, _, gradient, **__):
        last.append(time.perf_counter())
        line = {
            "loss": loss,
            "gradient": gradient,
            "seconds": last[-1] - last[-2],
            "dispatches": len(dispatches),
            "checkpoints": sum(
                isinstance(each, CheckpointWrapper) for each in trainer.model_parts[0].modules()
            ),
        }
        dispatches.clear()
        if dist.get_rank() == 0:
            print("STEP", json.dumps(line), flush=True)

    trainer.metrics_processor.log = log
    trainer.train()
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    import titan_on_cpus  # the copy in which torchtitan finds the configurations

    titan_on_cpus.main()
