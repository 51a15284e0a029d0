"""What the compiled modules need of a device: its allocator, its stream, and views of its tensors."""

import contextlib
import importlib
from collections.abc import Callable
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
        self._release_later: Callable[[object], None] | None = None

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

    def connect(self, class_name: str, peers: Any, *arguments: object) -> Any:
        """As `make`, for a class that has peers. A place serves one such object, through `move`."""
        self._release_later = peers.release_later
        return self.make(class_name, peers, *arguments)

    def move(self, call: Callable[..., Any], *arguments: object, **tensors: Tensor | None) -> Any:
        """Makes a collective call, whose last arguments are views of the tensors.

        If it fails, a late message may still read or write them, so their release is deferred.
        """
        usable = [self._usable(name, tensor) for name, tensor in tensors.items()]
        try:
            return call(*arguments, *(None if tensor is None else to_dlpack(tensor) for tensor in usable))
        except BaseException:
            if self._release_later is not None:
                self._release_later([tensor.untyped_storage() for tensor in usable if tensor is not None])
            raise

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
        """A DLPack capsule."""
        return None if tensor is None else to_dlpack(self._usable(name, tensor))

    def _usable(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """Only a tensor whose rows are not contiguous, or are broadcast, is copied."""
        if tensor is None:
            return None
        if tensor.device != self.device:
            raise ValueError(f"hmoe: {name} is on {tensor.device}, but the call runs on {self.device}.")
        if not (tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]):
            tensor = tensor.contiguous()
        return tensor


def require_matrix(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise ValueError(f"hmoe: {name} has the shape {list(tensor.shape)}; it must have 2 dimensions.")
