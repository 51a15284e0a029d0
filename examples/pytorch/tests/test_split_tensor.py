"""An operation on a `SplitTensor` gives what it gives on the whole tensor, or an error with the remedy."""

import copy
import functools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

TABLES = {
    "uneven": hmoe.Placement.even(10, 4),
    "a_rank_has_none": hmoe.Placement.even(3, 4),
    "replicas": hmoe.Placement(4, [[3, 0], [0], [1, 0, 2], [2, 3]]),
}
on_each_table = pytest.mark.parametrize("table", TABLES)


@functools.cache
def dispatcher_for(table):
    dispatcher = hmoe.Dispatcher(experts=TABLES[table].experts, top_k=1, hidden=8, spare_slots=2)
    dispatcher.set_placement(TABLES[table])
    return dispatcher


def pair_of(table):
    dispatcher = dispatcher_for(table)
    whole = torch.randn(dispatcher.experts, 6, 8, generator=torch.Generator().manual_seed(0))
    own = whole[dispatcher.local_experts]
    return whole, hmoe.SwiGLUExperts(own, own.clone(), dispatcher=dispatcher).gate_up.detach()


def plain(like):
    return torch.arange(like.numel()).view(like.shape).cos()


def made_whole(result):
    if isinstance(result, (list, tuple)):
        return [made_whole(each) for each in result]
    return result.full_tensor() if isinstance(result, hmoe.SplitTensor) else result


STAY_SPLIT = [
    lambda x: (x * 2 + plain(x)).tanh_().clamp(max=plain(x)[0]),
    lambda x: torch.where(x > 0, x, plain(x)).bfloat16(),
    lambda x: x.mT @ x,
    lambda x: x @ plain(x)[0].T,
    lambda x: x / x.norm(dim=(-2, -1), keepdim=True),
    lambda x: torch.cat([x[:, 1:4], x.permute(0, 1, 2)], 1).softmax(-1),
    lambda x: x.flatten()[::3],
    lambda x: x.view(-1, 8).unsqueeze(1).sum(-1),
    lambda x: x.new_ones(len(x), 1, 8).lerp_(x.mean(1, keepdim=True), 0.5),
    lambda x: torch.zeros_like(x).copy_(plain(x)),
    lambda x: torch._foreach_add([x, plain(x)], [plain(x), plain(x)])[0],
    lambda x: x.gather(1, x.topk(2, 1).indices).flip(2).cumsum(1).index_select(2, torch.tensor([5, 0])),
    copy.deepcopy,
]
REDUCTIONS = [
    *(torch.sum, torch.mean, torch.max, torch.min, torch.norm, torch.std, torch.median, torch.argmax),
    *(functools.partial(torch.linalg.vector_norm, ord=order) for order in (0, 1, 3, torch.inf, -torch.inf)),
    lambda x: x.sum(0),
    lambda x: x.mean((0, 2), keepdim=True),
    lambda x: x.max(0).indices,
    lambda x: ((x > 2).any(), x.isfinite().all(), (x > 0).sum()),
    lambda x: torch.dot(x.flatten(), plain(x).flatten()),
    lambda x: torch._foreach_norm([plain(x), x]),
    lambda x: (torch.equal(x, x.clone()), torch.equal(x, x.clamp(max=x.max() - 1e-3))),
]
REFUSED = [
    lambda x: x[0],
    lambda x: x[1:],
    lambda x: x.transpose(0, 1),
    lambda x: x.view(1, -1),
    lambda x: x.cumsum(0),
    lambda x: x.softmax(0),
    lambda x: x.squeeze(),
    lambda x: x.renorm(2, 1, 0.5),
    lambda x: torch._weight_norm(x, torch.ones(1, 1, 8), 2),
    lambda x: x.unique(dim=1),
    lambda x: x.gather(1, torch.zeros(1, 2, 8, dtype=torch.int64)),
    lambda x: torch.cat([x.flatten(), torch.ones(3)]),
    lambda x: x.flatten(1) @ x.flatten(1).T,
    lambda x: plain(x).copy_(x),
    lambda x: torch._foreach_add_([plain(x)], [x]),
    lambda x: x + torch.ones(len(x) + 1, 6, 8),
    lambda x: setattr(x, "data", torch.empty(0)),
    lambda x: dist.all_reduce(x),
    lambda x: dist.broadcast(x, 0),
    lambda x: dist.all_gather([torch.empty(x.shape) for _ in range(4)], x),
    lambda x: x.numpy(),
    lambda x: x.data_ptr(),
]


@on_each_table
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_work_on_each_expert_stays_split(table, mode):
    whole, split = pair_of(table)
    with mode():
        for number, operation in enumerate(STAY_SPLIT):
            result = operation(split)
            assert isinstance(result, hmoe.SplitTensor), number
            assert_close({number: result.full_tensor()}, {number: operation(whole)})


@on_each_table
def test_a_reduction_counts_each_expert_once(table):
    whole, split = pair_of(table)
    for number, operation in enumerate(REDUCTIONS):
        assert_close({number: made_whole(operation(split))}, {number: operation(whole)})


@on_each_table
def test_the_rest_is_refused(table):
    _, split = pair_of(table)
    for operation in REFUSED:
        with pytest.raises(ValueError, match=r"hmoe: .* to_local\(\) .* an optimizer of their own"):
            operation(split)


def test_safetensors_gets_the_remedy():
    with pytest.raises(RuntimeError, match="hmoe: .*whole_state_dict"):
        safetensors.torch.save({"x": pair_of("uneven")[1]})


@on_each_table
def test_one_seed_gives_the_whole_models_numbers(table):
    for draw in (
        nn.init.normal_,
        nn.init.kaiming_uniform_,
        nn.init.trunc_normal_,
        torch.randn_like,
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: x[:, :3, :3].contiguous().normal_(),
    ):
        results = []
        for tensor in pair_of(table):
            torch.manual_seed(1)
            results.append((made_whole(draw(tensor)), torch.rand(1)))
        assert_close(*results, rtol=0, atol=0)


def test_gradients_pass_through_reductions_and_to_local():
    whole, split = (each.requires_grad_() for each in pair_of("uneven"))
    (whole.norm() + whole.sin().sum()).backward()
    (split.norm() + split.to_local().sin().sum()).backward()
    assert_close(split.grad.full_tensor(), whole.grad)


@on_each_table
def test_gradients_pass_through_parts_of_each_expert(table):
    whole, split = (each.requires_grad_() for each in pair_of(table))
    for x in (whole, split):
        (x[:, :3].square().sum() + x[:, 4].norm() + x.chunk(2, 2)[1].sin().sum()).backward()
    assert_close(split.grad.full_tensor(), whole.grad)


def test_a_change_before_the_backward_pass_is_refused():
    split = pair_of("uneven")[1].requires_grad_()
    loss = split.to_local().square().sum()
    with torch.no_grad():
        split.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place before their backward pass"):
        loss.backward()


def test_a_distributed_checkpoint_takes_every_ranks_rows(shared_folder):
    whole, split = pair_of("uneven")
    dcp.save({"x": split}, checkpoint_id=shared_folder)
    for empty in (torch.zeros_like(whole), torch.zeros_like(split)):
        dcp.load({"x": empty}, checkpoint_id=shared_folder)
        assert torch.equal(made_whole(empty), whole)


def test_a_reduction_on_one_rank_alone_ends_with_the_remedy():
    dispatcher = hmoe.Dispatcher(
        experts=4, top_k=1, hidden=8, group=dist.new_group(), exchange=hmoe.Exchange(timeout=2)
    )
    experts = hmoe.SwiGLUExperts(torch.ones(1, 4, 8), torch.ones(1, 8, 2), dispatcher=dispatcher)
    assert experts.down.sum() == 64
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match=r"needs every rank.* to_local\(\)"):
            experts.down.norm()
    dist.barrier()
