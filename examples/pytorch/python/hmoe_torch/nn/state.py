"""Labels a rank's experts in a `state_dict`, and takes the rank's own part of what is loaded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .held import HeldExperts, held_by
from .schedule import expect_new_weights
from .shard import (
    SAVE_WHOLE,
    ExpertShard,
    Part,
    has_same_rows,
    made_whole,
    own_rows,
    part_of,
    require_part,
    shard_of,
    stored_form,
    take_rows,
)
from .split_rules import moved
from .split_tensor import SplitTensor

_FORMAT_KEY, _FORMAT = "hmoe_format", 2  # in a state_dict's metadata; version 1 wrote no such key


def keep_state_of(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_label_state)
    module.register_load_state_dict_pre_hook(_take_own_state)
    module.register_load_state_dict_post_hook(_note_loading)


def _plain_part(held: HeldExperts, tensor: Tensor) -> tuple[Part, torch.Size]:
    """Rows of experts are part of a tensor with all rows. Anything else gets a dimension for the rank."""
    layout = held.layout
    assert layout is not None
    if held.is_stacked() and tensor.shape[:1] == (len(layout.experts),):
        return part_of(layout, layout.total), torch.Size([layout.total, *tensor.shape[1:]])
    return Part(layout.rank, 1, layout.ranks), torch.Size([layout.ranks, *tensor.shape])


def labelled(held: HeldExperts, tensor: Tensor) -> Tensor:
    """It shares the tensor's memory."""
    if isinstance(tensor, SplitTensor):
        return stored_form(tensor)
    assert held.layout is not None and held.engine is not None
    held.require(held.engine.layout)
    part, whole_shape = _plain_part(held, tensor)
    rows = tensor.detach().as_subclass(Tensor)
    return shard_of(
        rows if rows.dim() == len(whole_shape) else rows[None], held.layout, part.first, part.total
    )


def is_unlabelled(held: HeldExperts, stored: Tensor, like: Tensor) -> bool:
    """Whether a stored tensor holds one rank's experts without saying which."""
    if isinstance(stored, (DTensor, SplitTensor)):
        return False
    if isinstance(like, SplitTensor):
        return stored.shape == like.local_rows.shape != like.shape
    return stored.shape == like.shape != _plain_part(held, like)[1]


def refuse_unlabelled(held: HeldExperts, key: str, stored: Tensor, like: Tensor) -> None:
    if isinstance(like, nn.Parameter) and is_unlabelled(held, stored, like):
        raise ValueError(
            f"hmoe: {key} holds one rank's experts, and does not say which. Load the whole model's "
            f"tensors or this rank's own state_dict(), or save with {SAVE_WHOLE}."
        )


def own_form(held: HeldExperts, name: str, stored: Tensor, like: Tensor) -> Tensor:
    """A stored tensor as this rank keeps one like `like`. One of another shape is returned as it is."""
    if isinstance(like, SplitTensor):
        return _as_split(name, stored, like)
    part, whole_shape = _plain_part(held, like)
    if isinstance(stored, ExpertShard):
        assert held.layout is not None
        by_row = stored.rows.shape == like.shape  # as version 2 took a layer whose width was the rank's slots
        rows = take_rows(name, stored, held.layout) if by_row else require_part(name, stored, part)
    elif (stored := made_whole(name, stored)).shape == whole_shape:
        rows = stored.narrow(0, part.first, part.length).clone()
    else:
        return stored
    return rows if rows.dim() == like.dim() else rows.squeeze(0)


def _as_split(name: str, stored: Tensor, like: SplitTensor) -> Tensor:
    layout = like.expert_layout
    if isinstance(stored, SplitTensor):
        return stored if stored.expert_layout.matches(layout) else moved(stored, layout)
    if isinstance(stored, ExpertShard):
        return SplitTensor(take_rows(name, stored, layout), layout, len(stored))
    if isinstance(stored, DTensor) and has_same_rows(name, stored, layout):
        return SplitTensor(stored.to_local().detach(), layout, len(stored))
    stored = made_whole(name, stored).detach()
    if stored.shape == (like.numel(),) or (stored.dim() > 0 and len(stored) == len(like)):
        # A copy, so that whoever keeps the part does not keep the whole.
        return SplitTensor(own_rows(stored, layout).clone(), layout, len(stored))
    if stored.dim() == like.dim() and len(stored) == len(layout.experts):
        return SplitTensor(stored, layout)  # of version 1, which had no labels
    return stored


def _tensors_in(
    state: dict[str, Any], prefix: str, module: nn.Module
) -> Iterator[tuple[HeldExperts, str, Tensor]]:
    if (held := held_by(module)) is None:
        return
    is_split = held.group is not None
    for name, tensor in held.tensors().items():
        # Wrappers for checkpointing leave their own name out of the keys.
        for key in {prefix + name, prefix + name.replace("_checkpoint_wrapped_module.", "")}:
            if isinstance(state.get(key), Tensor) and (is_split or isinstance(tensor, SplitTensor)):
                yield held, key, tensor


def _label_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for held, key, tensor in _tensors_in(state, prefix, module):
        metadata[_FORMAT_KEY] = _FORMAT
        # With `keep_vars` the caller wants the parameters themselves.
        if not isinstance(state[key], nn.Parameter):
            state[key] = labelled(held, tensor if isinstance(tensor, SplitTensor) else state[key])


def _take_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Takes the rank's own shard, the whole model's tensor, or version 1's plain tensor of its experts."""
    found = list(_tensors_in(state, prefix, module))
    if (holder := held_by(module)) is not None:
        holder.loads_labelled = bool(found) and not any(
            is_unlabelled(h, state[key], t) for h, key, t in found
        )
    for held, key, tensor in found:
        # Version 1 may have lost its metadata, as in a safetensors file, but then it holds no Parameter.
        from_named_parameters = not metadata.get("version") and isinstance(state[key], nn.Parameter)
        if _FORMAT_KEY in metadata or from_named_parameters:
            refuse_unlabelled(held, key, state[key], tensor)
        state[key] = own_form(held, key, state[key], tensor)


def _note_loading(module: nn.Module, _: object) -> None:
    if (held := held_by(module)) is not None and held.group is not None:
        if held.loads_labelled:
            held.whole_samples = held.sample()
        expect_new_weights()
