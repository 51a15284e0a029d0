"""How a rank's experts appear in a `state_dict`: as its part of the whole model's tensor."""

from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._pytree import tree_leaves, tree_map_only

from ._groups import gather_objects

SAVE_WHOLE = "hmoe_torch.whole_state_dict(model), called on every rank, or torch.distributed.checkpoint"


class Part(NamedTuple):
    """A run of a tensor's first dimension."""

    first: int
    length: int
    total: int

    def __str__(self) -> str:
        return f"{self.first} to {self.first + self.length - 1} of {self.total}" if self.length else "none"


class ExpertShard(DTensor):
    """A `DTensor` that knows which experts it holds, in a file too, and may be split unevenly.

    `to_local()` gives this rank's experts, and `full_tensor()`, which is collective, all of them.
    """

    part: Part

    def __new__(cls, local: Tensor, mesh: DeviceMesh, first: int, total: int) -> "ExpertShard":
        whole = torch.empty(total, *local.shape[1:], device="meta")
        spec = DTensorSpec(mesh, (Shard(0),), TensorMeta(whole.shape, whole.stride(), local.dtype))
        shard = DTensor.__new__(cls, local, spec, requires_grad=False)
        shard.part = Part(first, len(local), total)
        return shard

    def __init__(self, local: Tensor, mesh: DeviceMesh, first: int, total: int) -> None:
        pass

    def __repr__(self) -> str:
        return f"ExpertShard({self.part}, {self._local_tensor})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ExpertShard, (self._local_tensor, self.device_mesh, self.part.first, self.part.total)

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertShard":
        return self._holding(self._local_tensor.clone())

    def _holding(self, local: Tensor) -> "ExpertShard":
        return ExpertShard(local, self.device_mesh, self.part.first, self.part.total)

    def _refuse(self, what: object) -> NoReturn:
        raise ValueError(
            f"hmoe: {what} needs a whole tensor, but this rank holds experts {self.part}. "
            f"Use {SAVE_WHOLE}; or to_local() for this rank's experts alone."
        )

    def untyped_storage(self) -> NoReturn:
        self._refuse("writing a tensor's storage")

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Copies, casts and arithmetic run on this rank's part, and a reduction covers that part alone."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shard = next(tensor for tensor in tensors if isinstance(tensor, cls))
        for other in tensors:
            if other.part != shard.part if isinstance(other, cls) else other.shape == shard.shape:
                shard._refuse(operation)
        local_args, local_kwargs = tree_map_only(cls, lambda each: each._local_tensor, (args, kwargs or {}))
        if operation is torch.ops.aten.new_empty.default and args[1] == list(shard.shape):
            local_args = (local_args[0], shard._local_tensor.shape)  # as asynchronous checkpoints copy one
        result = operation(*local_args, **local_kwargs)
        if args and result is local_args[0] and operation._schema.is_mutable:
            return args[0]
        if isinstance(result, Tensor) and result.shape == shard._local_tensor.shape:
            return shard._holding(result)
        if any(isinstance(leaf, Tensor) and leaf.dim() > 0 for leaf in tree_leaves(result)):
            shard._refuse(operation)
        return result

    def full_tensor(self, **_: object) -> Tensor:
        group = self.device_mesh.get_group()
        parts = gather_objects(group, self.part)
        held = [row for part in parts for row in range(part.first, part.first + part.length)]
        if held != list(range(self.part.total)):
            raise ValueError(
                f"hmoe: the ranks hold {', '.join(map(str, parts))}, which is not each expert once."
            )
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device_mesh.device_type)
        whole.narrow(0, self.part.first, self.part.length).copy_(self._local_tensor)
        for rank, part in enumerate(parts):
            dist.broadcast(whole.narrow(0, part.first, part.length), group=group, group_src=rank)
        return whole

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, [Replicate()])
        return whole.redistribute(*args, **kwargs)

    # The protocol of torch.distributed.checkpoint, whose module takes long to import.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([self.part.first] + [0] * (self.dim() - 1))
        return [ChunkStorageMetadata(offsets, self._local_tensor.shape)] if self.part.length else []

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self._local_tensor)
        return [
            WriteItem(
                index=MetadataIndex(name, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk=chunk, properties=properties, size=self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self._local_tensor


ExpertShard.__module__ = "hmoe_torch"  # the name that files store
torch.serialization.add_safe_globals([ExpertShard])


def take_part(
    name: str, stored: Tensor, part: Part, local_shape: torch.Size, whole_shape: torch.Size
) -> Tensor:
    """This rank's part of a stored tensor. One of another shape is returned as it is."""
    if isinstance(stored, ExpertShard):
        if stored.part != part:
            raise ValueError(
                f"hmoe: {name} holds {stored.part}, but this rank needs {part}: another rank saved it. "
                f"Load each rank's own state_dict, or save with {SAVE_WHOLE}."
            )
        local = stored.to_local()
    else:
        if isinstance(stored, DTensor):
            _require_own(name, stored)
            stored = stored.full_tensor()
        if stored.shape != whole_shape:
            return stored
        # A copy, so that whoever keeps the part does not keep the whole.
        local = stored.narrow(0, part.first, part.length).clone()
    return local if local.dim() == len(local_shape) else local.squeeze(0)


def _require_own(name: str, stored: DTensor) -> None:
    """A mesh that comes from a file remembers the position of the rank that saved it."""
    mesh = stored.device_mesh
    if (saver := int(mesh.mesh[tuple(mesh.get_coordinate())])) != dist.get_rank():
        raise ValueError(f"hmoe: {name} is rank {saver}'s part of a tensor. Save with {SAVE_WHOLE}.")
