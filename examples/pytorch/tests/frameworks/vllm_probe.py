"""Methods that `--worker-extension-cls` adds to vLLM's workers."""

import os
from pathlib import Path

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context


def blocks_of(worker):
    return [module for module in worker.get_model().modules() if "experts" in module._modules]


class Probe:
    def record_blocks(self):
        """Keeps the first input and output of each MoE block. It needs --enforce-eager."""
        self.inputs, self.outputs = {}, {}

        def keep(store, block, tensor):
            store.setdefault(block, tensor.clone())

        for block in blocks_of(self):
            block.register_forward_pre_hook(lambda block, given: keep(self.inputs, block, given[0]))
            block.register_forward_hook(lambda block, _, output: keep(self.outputs, block, output))

    def save_blocks(self, file):
        torch.save([(self.inputs[block], self.outputs[block]) for block in blocks_of(self)], file)

    def replay_blocks(self, file, folder):
        """Writes each block's relative error. Each engine takes another number of the saved tokens."""
        errors, first = [], 5 * self.parallel_config.data_parallel_rank
        for block, (given, wanted) in zip(blocks_of(self), torch.load(file), strict=True):
            given, wanted = given[first:], wanted[first:].float()
            context = set_forward_context(None, self.vllm_config, num_tokens=len(given))
            with torch.inference_mode(), set_current_vllm_config(self.vllm_config), context:
                errors.append(((block(given).float() - wanted).norm() / wanted.norm()).item())
        mover = type(block.experts.routed_experts.quant_method.moe_kernel.prepare_finalize).__name__
        torch.save({"errors": errors, "mover": mover}, Path(folder, f"{os.getpid()}.errors"))

    def note_process(self, folder):
        Path(folder, str(os.getpid())).touch()
