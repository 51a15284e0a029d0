"""Compares a model whose experts are split with the whole model on one rank."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from hmoe_torch import SplitTensor, whole_state_dict

TOLERANCE = 1e-4  # of the largest magnitude; float32 sums in another order differ by far less


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, (DTensor, SplitTensor)) else tensor


def assert_near(got, wanted, name="", tolerance=TOLERANCE, floor=1e-3):
    """`floor` is the least magnitude to compare at, for tensors that are zero but for rounding."""
    scale = max(wanted.abs().max().item(), floor) if wanted.numel() else floor
    assert_close({name: got}, {name: wanted}, rtol=0, atol=tolerance * scale)


def assert_same_state(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert torch.equal(got[name], tensor), name


def check_same_weights(whole, split):
    trained = whole_state_dict(split)
    for name, wanted in whole.state_dict().items():
        assert_near(trained[name], wanted, name)


def gradients_of(model):
    """A parameter that took no part has a gradient of zero."""
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def save_on_rank_0(model, folder):
    model.save_pretrained(folder)  # which writes on rank 0 alone
    dist.barrier()
