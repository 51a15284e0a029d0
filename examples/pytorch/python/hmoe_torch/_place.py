"""What the compiled modules need of a device: its allocator, its stream, and views of its tensors."""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

# Selective checkpointing expects a layer to repeat its operations. hmoe's allocations and messages do not
# repeat, so they run out of its sight.
hidden_from_modes = torch._C._DisableTorchDispatch


class Place:
    def __init__(self, device: torch.device | str) -> None:
        device = torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"hmoe: the device is {device}; it must be the CPU or a CUDA GPU.")
        self.device = torch.empty(0, device=device).device  # with its index filled in
        self.threads = torch.get_num_threads()

    def make(self, class_name: str, *arguments: object) -> Any:
        """Constructs one of the compiled module's classes here."""
        on_gpu = self.device.type == "cuda"
        try:
            module = importlib.import_module("._cuda" if on_gpu else "._host", __package__)
        except ModuleNotFoundError as missing:
            raise RuntimeError(
                f"hmoe: this build has no module for {self.device}; install it again, with nvcc on the PATH."
            ) from missing
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            return getattr(module, class_name)(self, *arguments)

    def allocate(self, size: int) -> Tensor:
        try:
            with hidden_from_modes():
                return torch.empty(size, dtype=torch.uint8, device=self.device)
        except RuntimeError as failure:
            # The CPU's allocator has no exception class of its own.
            if isinstance(failure, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(failure):
                raise MemoryError(str(failure)) from failure
            raise

    def current_stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def view(self, name: str, tensor: Tensor | None) -> object:
        """A DLPack capsule. Only a tensor whose rows are not contiguous, or are broadcast, is copied."""
        if tensor is None:
            return None
        if tensor.device != self.device:
            raise ValueError(f"hmoe: {name} is on {tensor.device}, but the call runs on {self.device}.")
        if not (tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]):
            tensor = tensor.contiguous()
        return to_dlpack(tensor)


def require_matrix(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise ValueError(f"hmoe: {name} has the shape {list(tensor.shape)}; it must have 2 dimensions.")
