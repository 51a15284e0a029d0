"""How a rank's experts appear in a `state_dict`: as its part of the whole model's tensor."""

import weakref
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..ops.groups import gather_objects, ranks_of
from ..ops.handles import target_of
from ..ops.placement import Layout
from ..ops.private import global_name
from .arguments import map_tensors, schema_of, tensors_in
from .split_tensor import SplitTensor

_SPECS, _SAVING = "torch.distributed.tensor._dtensor_spec", "saving or loading a rank's experts"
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
    rows: Tensor

    def __new__(cls, local: Tensor, mesh: DeviceMesh, first: int, total: int) -> "ExpertShard":
        whole = torch.empty(total, *local.shape[1:], device="meta")
        meta = global_name(_SPECS, "TensorMeta", _SAVING)(whole.shape, whole.stride(), local.dtype)
        spec = global_name(_SPECS, "DTensorSpec", _SAVING)(mesh, (Shard(0),), meta)
        shard = DTensor.__new__(cls, local, spec, requires_grad=False)
        shard.part, shard.rows = Part(first, len(local), total), local
        return shard

    def __init__(self, local: Tensor, mesh: DeviceMesh, first: int, total: int) -> None:
        pass

    def __repr__(self) -> str:
        return f"ExpertShard({self.part}, {self.rows})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ExpertShard, (self.rows, self.device_mesh, self.part.first, self.part.total)

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertShard":
        return self.holding(self.rows.clone())

    def holding(self, local: Tensor) -> "ExpertShard":
        return ExpertShard(local, self.device_mesh, self.part.first, self.part.total)

    def refuse(self, what: object) -> NoReturn:
        raise ValueError(
            f"hmoe: {what} needs a whole tensor, but this rank holds experts {self.part}. "
            f"Use {SAVE_WHOLE}; or to_local() for this rank's experts alone."
        )

    def untyped_storage(self) -> NoReturn:
        self.refuse("writing a tensor's storage")

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Copies, casts and arithmetic run on this rank's part, and whatever needs the others is refused."""
        tensors = list(tensors_in((args, kwargs)))
        shard = next(tensor for tensor in tensors if isinstance(tensor, cls))
        for other in tensors:
            if other.part != shard.part if isinstance(other, cls) else other.shape == shard.shape:
                shard.refuse(operation)
        local_args, local_kwargs = map_tensors(
            lambda each: each.rows if isinstance(each, cls) else each, (args, kwargs or {})
        )
        if operation is torch.ops.aten.new_empty.default and args[1] == list(shard.shape):
            local_args = (local_args[0], shard.rows.shape)  # as asynchronous checkpoints copy one
        result = operation(*local_args, **local_kwargs)
        if args and result is local_args[0] and schema_of(operation).is_mutable:
            return args[0]
        if isinstance(result, Tensor) and result.shape == shard.rows.shape:
            return shard.holding(result)
        if next(tensors_in(result), None) is not None:
            shard.refuse(operation)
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
        whole.narrow(0, self.part.first, self.part.length).copy_(self.rows)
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
        return [ChunkStorageMetadata(offsets, self.rows.shape)] if self.part.length else []

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.rows)
        return [
            WriteItem(
                index=MetadataIndex(name, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk=chunk, properties=properties, size=self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self.rows


ExpertShard.__module__ = "hmoe_torch"  # the name that files store
torch.serialization.add_safe_globals([ExpertShard])


_meshes: weakref.WeakKeyDictionary[Any, dict[str, DeviceMesh]] = weakref.WeakKeyDictionary()  # by engine


def shard_of(rows: Tensor, layout: Layout, first: int, total: int) -> Tensor:
    """It shares their memory."""
    if not layout.is_even:
        raise ValueError(
            "hmoe: experts are saved in the even placement; move them there first, with place_experts."
        )
    engine, device_type = target_of(layout.engine_key), "cuda" if rows.is_cuda else "cpu"
    if engine.size == 1:
        return rows
    meshes = _meshes.setdefault(engine, {})
    if device_type not in meshes:
        meshes[device_type] = DeviceMesh.from_group(engine.group, device_type)
    return ExpertShard(rows, meshes[device_type], first, total)


def part_of(layout: Layout, total: int) -> Part:
    """In the even placement, of a tensor with `total` rows."""
    each = total // layout.total
    return Part(layout.experts[0] * each if layout.experts else 0, len(layout.experts) * each, total)


def stored_form(split: SplitTensor) -> Tensor:
    first, _, total = part_of(split.expert_layout, len(split))
    return shard_of(split.local_rows.detach(), split.expert_layout, first, total)


def own_rows(whole: Tensor, layout: Layout) -> Tensor:
    """A view, if this rank's experts are consecutive."""
    first, length, _ = part_of(layout, len(whole))
    if list(layout.experts) == list(
        range(min(layout.experts, default=0), max(layout.experts, default=-1) + 1)
    ):
        return whole.narrow(0, first, length)
    return whole.unflatten(0, (layout.total, -1))[list(layout.experts)].flatten(0, 1)


def require_part(name: str, stored: ExpertShard, part: Part) -> Tensor:
    if stored.part != part:
        raise ValueError(
            f"hmoe: {name} holds {stored.part}, but this rank needs {part}: another rank saved it. "
            f"Load each rank's own state_dict, or save with {SAVE_WHOLE}."
        )
    return stored.rows


def take_rows(name: str, stored: ExpertShard, layout: Layout) -> Tensor:
    if not layout.is_even:
        raise ValueError(
            f"hmoe: {name} was saved in the even placement; load it there, or load whole tensors."
        )
    return require_part(name, stored, part_of(layout, len(stored)))


def has_same_rows(name: str, stored: DTensor, layout: Layout) -> bool:
    """Whether one of PyTorch's own shards holds just this rank's experts. All ranks get the same answer."""
    _require_own(name, stored)
    group = target_of(layout.engine_key).group
    same_ranks = group is not None and stored.device_mesh.mesh.tolist() == list(ranks_of(group))
    equal_parts = layout.is_even and layout.total % layout.ranks == 0 and len(stored) == layout.total
    return same_ranks and equal_parts and stored.placements == (Shard(0),)


def made_whole(name: str, stored: Tensor) -> Tensor:
    """Collective for one of PyTorch's own shards."""
    if not isinstance(stored, DTensor):
        return stored
    _require_own(name, stored)
    return stored.full_tensor()


def _require_own(name: str, stored: DTensor) -> None:
    """A mesh that comes from a file remembers the position of the rank that saved it."""
    mesh = stored.device_mesh
    if (saver := int(mesh.mesh[tuple(mesh.get_coordinate())])) != dist.get_rank():
        raise ValueError(f"hmoe: {name} is rank {saver}'s part of a tensor. Save with {SAVE_WHOLE}.")
