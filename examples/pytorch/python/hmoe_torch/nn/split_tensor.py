"""The type of the experts' parameters, and so of their gradients and optimizer state."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..ops.library import operator
from ..ops.place import packed
from ..ops.placement import Layout
from ..ops.private import global_name, member
from .schedule import expect_new_weights

REMEDY = (
    "Use to_local() for this rank's experts, or full_tensor() on every rank for all of them. Keep "
    "hmoe_torch.expert_parameters(model) out of a tool that copies, flattens or sends parameters, and give "
    "them an optimizer of their own, such as AdamW. Save with hmoe_torch.whole_state_dict(model)."
)


class SplitTensor(Tensor):
    """A tensor of the whole model, whose first dimension is the experts, with memory for this rank's alone.

    An operation on it gives what it would give on the whole tensor, or raises. One that reduces over the
    experts is collective. The modules that hold those rules build on this class, so its methods import them.
    """

    local_rows: Tensor
    expert_layout: Layout

    def __new__(cls, local_rows: Tensor, layout: Layout, whole_rows: int | None = None) -> "SplitTensor":
        """`whole_rows` is a multiple of the number of experts, if each has several."""
        split = cls._make_wrapper_subclass(
            cls,
            (layout.total if whole_rows is None else whole_rows, *local_rows.shape[1:]),
            strides=local_rows.stride(),
            dtype=local_rows.dtype,
            device=local_rows.device,
        )
        split.local_rows, split.expert_layout = local_rows, layout
        return split

    def __init__(self, *_: object) -> None:
        pass

    def to_local(self) -> Tensor:
        """A row for each of `dispatcher.local_experts`, in the same memory. Gradients pass through it."""
        if not torch.compiler.is_compiling():
            expect_new_weights()
        return local_rows(self)

    def full_tensor(self) -> Tensor:
        """All experts, with no gradient. Collective."""
        from .split_reductions import gather_whole

        return gather_whole(self.detach())

    def refuse(self, what: object) -> NoReturn:
        held = list(self.expert_layout.experts)
        raise ValueError(
            f"hmoe: {what} cannot be done on a tensor of experts of shape {list(self.shape)}, of which this "
            f"rank holds {held}. {REMEDY}"
        )

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        """PyTorch's own would change the shape and keep the rows."""
        from .split_rules import as_split

        new = as_split(self, new, "assigning this tensor to .data").detach()
        Tensor.data.__set__(self, new)
        self.local_rows, self.expert_layout = new.local_rows, new.expert_layout

    def data_ptr(self) -> NoReturn:
        self.refuse("reading memory directly")

    def untyped_storage(self) -> torch.UntypedStorage:
        """It has no memory. PyTorch's error for its address, which some tools catch, would name no remedy."""
        storage = super().untyped_storage()
        storage.data_ptr = _no_address
        return storage

    def numpy(self, **_: object) -> NoReturn:
        self.refuse("numpy()")

    def tolist(self) -> NoReturn:
        self.refuse("tolist()")

    def __repr__(self) -> str:
        return (
            f"SplitTensor({list(self.shape)}, experts {list(self.expert_layout.experts)}: {self.local_rows})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "SplitTensor":
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | vars(twin))  # which says, among other things, that it is a parameter
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets an `ExpertShard`, which says whose experts they are."""
        return self._stored_form().__reduce_ex__(protocol)

    def _stored_form(self) -> Any:
        from .shard import stored_form

        return stored_form(self)

    # The protocol of torch.distributed.checkpoint, which would otherwise write one rank's rows for all.

    def __create_chunk_list__(self) -> Any:
        return self._stored_form().__create_chunk_list__()

    def __create_write_items__(self, name: str, _: object) -> Any:
        return self._stored_form().__create_write_items__(name, _)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self.local_rows

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from .split_rules import apply

        return apply(operation, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Layout]:
        return ["local_rows"], self.expert_layout

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], layout: Layout, shape: Any, _: object
    ) -> "SplitTensor":
        return SplitTensor(inner["local_rows"], layout, shape[0])


def _no_address() -> NoReturn:
    raise RuntimeError(f"hmoe: a tensor of experts has no address, since it is on several ranks. {REMEDY}")


def become_split(tensor: Tensor, split: Tensor, gradient: Tensor | None) -> None:
    """Gives `tensor` other contents. It is the same object afterwards, since an optimizer may hold it."""
    feature = "splitting or casting the experts"
    split = nn.Parameter(split, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else split
    # `torch.utils.swap_tensors` would refuse a parameter that a graph or a weak reference still holds.
    global_name("torch._C", "_swap_tensor_impl", feature)(tensor, split)
    tensor.__class__, split.__class__ = SplitTensor, type(tensor)
    before = dict(vars(tensor))
    vars(tensor).update(vars(split))
    split.__dict__ = before
    tensor.grad = gradient
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (registered := member(tensor, hooks, feature)) is not None:
            setattr(tensor, hooks, registered)  # which attaches them to the new tensor


def keep_rows(tensor: Tensor, layout: Layout, take: Callable[[Tensor], Tensor]) -> None:
    """Makes a plain tensor a `SplitTensor`, of the rows that `take` gives."""
    gradient = None if tensor.grad is None else SplitTensor(take(tensor.grad), layout)
    become_split(tensor, SplitTensor(take(tensor.detach()), layout), gradient)


# A `SplitTensor` answers these two itself, with no copy. A plain tensor is that of one rank with all experts.


@operator("local_rows(Tensor split) -> Tensor", packed, ordered=False)
def local_rows(split: Tensor) -> Tensor:
    return packed(split)


@operator("split_like(Tensor rows, Tensor split) -> Tensor", lambda rows, split: packed(rows), ordered=False)
def split_like(rows: Tensor, split: Tensor) -> Tensor:
    return packed(rows)


def _version_of(split: Tensor) -> int:
    return member(split, "_version", "training split experts")


def _remember(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    (ctx.split,) = inputs  # not saved, since a checkpoint inside the experts saves it only the second time
    ctx.version = _version_of(ctx.split)


def _differentiate(ctx: Any, gradient: Tensor) -> Tensor:
    if _version_of(ctx.split) != ctx.version:  # PyTorch's own check sees only the rows
        raise RuntimeError("hmoe: the experts' weights were changed in place before their backward pass.")
    return split_like(gradient, ctx.split.detach())


local_rows.register_autograd(_differentiate, setup_context=_remember)
split_like.register_autograd(lambda ctx, gradient: (local_rows(gradient), None))
