"""What the compiled modules need of a device: its allocator, its stream, and views of its tensors."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

Tensors = dict[str, Tensor | None]
DEVICE_TYPES = ("cpu", "cuda")


def compiled_module(device_type: str) -> Any:
    try:
        return importlib.import_module("hmoe_torch._cuda" if device_type == "cuda" else "hmoe_torch._host")
    except ModuleNotFoundError as missing:
        raise RuntimeError(
            f"hmoe: this build has no module for {device_type}; install it again, with nvcc on the PATH."
        ) from missing


class Place:
    def __init__(self, device: torch.device | str) -> None:
        device = torch.device(device)
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"hmoe: the device is {device}; it must be the CPU or a CUDA GPU.")
        self.device = torch.empty(0, device=device).device  # with its index filled in
        self.threads = torch.get_num_threads()
        self._release_later: Callable[[object], None] | None = None

    def make(self, class_name: str, *arguments: object) -> Any:
        """Constructs one of the compiled module's classes here."""
        module = compiled_module(self.device.type)
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            return getattr(module, class_name)(self, *arguments)

    def connect(self, class_name: str, peers: Any, *arguments: object) -> Any:
        """As `make`, for a class that has peers. A place serves one such object, through `call`."""
        self._release_later = peers.release_later
        return self.make(class_name, peers, *arguments)

    def usable(self, tensors: Tensors) -> dict[str, Tensor]:
        """Those that are given. Only a tensor whose rows are not contiguous, or are broadcast, is copied."""
        given = {}
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if tensor.device != self.device:
                raise ValueError(f"hmoe: {name} is on {tensor.device}, but the call runs on {self.device}.")
            strided = tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
            given[name] = tensor if strided else tensor.contiguous()
        return given

    def call(self, method: Callable[..., Any], tensors: Tensors, *arguments: object) -> Any:
        """Gives a compiled method views of the tensors, by name, and then the arguments."""
        return self.call_with(method, self.usable(tensors), *arguments)

    def call_with(self, method: Callable[..., Any], usable: dict[str, Tensor], *arguments: object) -> Any:
        try:
            return method({name: to_dlpack(tensor) for name, tensor in usable.items()}, *arguments)
        except BaseException:
            self.release_later(usable)
            raise

    def release_later(self, usable: dict[str, Tensor]) -> None:
        """After a failure, a late message may still read or write the call's tensors."""
        if self._release_later is not None:
            self._release_later([tensor.untyped_storage() for tensor in usable.values()])

    def allocate(self, size: int) -> Tensor:
        # The CPU's allocator has no exception class of its own, and no other way to fail.
        exhausted = RuntimeError if self.device.type == "cpu" else torch.OutOfMemoryError
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except exhausted as failure:
            raise MemoryError(str(failure)) from failure

    def current_stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream


def require_tensor(name: str, given: object) -> None:
    """A meta tensor would reach an operator's fake kernel, and so leave this rank out of the call."""
    if not isinstance(given, Tensor):
        raise ValueError(f"hmoe: {name} is a {type(given).__name__}; it must be a tensor.")
    if given.device.type not in DEVICE_TYPES:
        raise ValueError(f"hmoe: {name} is on {given.device}; it must be on the CPU or a CUDA GPU.")


def require_matrix(name: str, given: Tensor) -> None:
    require_tensor(name, given)
    if given.dim() != 2:
        raise ValueError(f"hmoe: {name} has the shape {list(given.shape)}; it must have 2 dimensions.")


def packed(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def flat_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
