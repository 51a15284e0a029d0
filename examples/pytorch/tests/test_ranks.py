"""The all-to-all, sub-groups and failures, on 4 ranks."""

import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from model_pairs import PAIRS, layers_of
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import hmoe_torch as hmoe
from hmoe_torch.ops.groups import await_all_ranks

pytestmark = pytest.mark.four_ranks


def exchanged_by_pytorch(send, sent, received):
    receive = send.new_empty(sum(received), *send.shape[1:])
    dist.all_to_all_single(receive, send, received, sent)
    return receive


@pytest.mark.parametrize("algorithm", ["automatic", "flat", "leader", "rail"])
@pytest.mark.parametrize("ragged", [False, True])
def test_all_to_all_matches_pytorch(algorithm, ragged):
    nodes = () if algorithm == "automatic" else (0, 1, 0, 1)
    ranks = hmoe.Communicator(exchange=hmoe.Exchange(algorithm=algorithm, nodes=nodes))
    sent = [(ranks.rank + 2 * peer) % 3 if ragged else 2 for peer in range(ranks.size)]
    received = [(peer + 2 * ranks.rank) % 3 if ragged else 2 for peer in range(ranks.size)]
    torch.manual_seed(ranks.rank)
    send = torch.randn(sum(sent), 3, 5, dtype=torch.float64, requires_grad=True)

    receive = hmoe.all_to_all(ranks, send, sent, received) if ragged else hmoe.all_to_all(ranks, send)
    gradient = torch.randn_like(receive)
    receive.backward(gradient)

    assert torch.equal(receive, exchanged_by_pytorch(send.detach(), sent, received))
    assert torch.equal(send.grad, exchanged_by_pytorch(gradient, received, sent))


def test_a_layer_on_a_sub_group_where_one_rank_has_no_tokens():
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    dispatcher = hmoe.Dispatcher(experts=4, top_k=2, hidden=8, max_tokens=9, group=pair)
    assert dispatcher.local_experts == [2 * pair.rank(), 2 * pair.rank() + 1]
    torch.manual_seed(dist.get_rank())
    tokens = torch.randn(3 * dist.get_rank(), 8, requires_grad=True)
    ids, weights = hmoe.route(torch.randn(len(tokens), 4), 2, hmoe.MIXTRAL)

    plan = dispatcher.plan(ids, weights)
    factors = torch.tensor(dispatcher.local_experts).repeat_interleave(plan.counts)
    output = hmoe.combine(plan, hmoe.dispatch(plan, tokens) * factors[:, None])
    output.sum().backward()

    slopes = (weights * ids).sum(1, keepdim=True)
    assert_close(output, tokens * slopes)
    assert_close(tokens.grad, slopes.expand_as(tokens))


def test_ranks_that_disagree_all_raise():
    with pytest.raises(ValueError, match="disagree on top_k"):
        hmoe.Dispatcher(experts=4, top_k=1 + dist.get_rank() % 2, hidden=8, max_tokens=1)


def test_one_ranks_bad_id_raises_on_all_and_leaves_the_dispatcher_usable():
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8, max_tokens=1)
    with pytest.raises(ValueError, match="77"):
        dispatcher.plan(torch.tensor([[77 if dist.get_rank() == 2 else 0]]), torch.ones(1, 1))
    assert dispatcher.plan(torch.tensor([[dist.get_rank()]]), torch.ones(1, 1)).host_counts == [1]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda ids: ids.float(), "ids has the wrong dtype, torch.float32"),
        (lambda ids: ids.short(), "ids has the wrong dtype, torch.int16"),
        (lambda ids: ids[0], "ids has the shape"),
        (lambda ids: ids.tolist(), "ids is a list"),
        (lambda ids: ids.to("meta"), "ids is on meta"),
    ],
)
def test_one_ranks_bad_tensor_raises_on_all(mistake, cause):
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8, max_tokens=1)
    ids, weights = torch.tensor([[dist.get_rank()]]), torch.ones(1, 1)
    with pytest.raises(ValueError, match=f"on rank 2 .*{cause}"):
        dispatcher.plan(mistake(ids) if dist.get_rank() == 2 else ids, weights)
    assert dispatcher.plan(ids, weights).host_counts == [1]


@pytest.mark.parametrize("windows", [True, False])
@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_ranks_in_different_layers_all_raise(pair, windows):
    _, model = PAIRS[pair](exchange=hmoe.Exchange(windows=windows))
    first, second = (layer.mlp if pair == "swapped" else layer for layer in layers_of(model))
    tokens = torch.ones(1, 2, next(model.parameters()).shape[1])
    for other in (second, copy.deepcopy(first)):
        with pytest.raises(ValueError, match="ranks disagree on the plan's tag.* different layers"):
            (other if dist.get_rank() == 3 else first)(tokens)


def test_ranks_whose_layers_have_different_dtypes_all_raise():
    _, model = PAIRS["moe"]()
    with pytest.raises(ValueError, match="ranks disagree on their tokens: .*bfloat16.* on rank 1"):
        (model.bfloat16() if dist.get_rank() == 1 else model)(torch.tensor([[1]]))


def test_a_dispatcher_from_before_the_process_group_stays_alone_as_it_grows(monkeypatch):
    with monkeypatch.context() as before_the_group:
        before_the_group.setattr(type(dist.distributed_c10d._world), "default_pg", None)
        dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8)
        with pytest.raises(ValueError, match="hmoe: .* no process group yet"):
            PAIRS["swapped"]()
    plan = dispatcher.plan(torch.arange(400)[:, None] % 4, torch.ones(400, 1))
    assert plan.host_counts == [100] * 4


def test_a_group_that_cannot_carry_host_memory_gets_one_that_can():
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8, group=dist.new_group(backend="cuda:gloo"))
    assert dispatcher.plan(torch.full((100, 1), dist.get_rank()), torch.ones(100, 1)).host_counts == [100]


def test_the_wait_before_nccls_first_call_has_the_deadline():
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match="waited 0.5 s for the others"):
            await_all_ranks(group, 0.5)
    dist.barrier()
    if dist.get_rank() != 0:
        await_all_ranks(group, 60)  # which ends rank 0's abandoned call


@pytest.mark.parametrize("windows", [True, False])
def test_an_absent_rank_is_a_timeout(windows):
    ranks = hmoe.Communicator(dist.new_group(), exchange=hmoe.Exchange(timeout=3, windows=windows))
    if ranks.rank != 3:
        with pytest.raises(TimeoutError, match=r"waited 3 s for .*3"):
            hmoe.all_to_all(ranks, torch.ones(ranks.size))
    dist.barrier()


@pytest.mark.parametrize("call", ["all_to_all", "dispatch"])
def test_a_failed_calls_tensor_is_kept_until_its_late_messages_have_gone(call):
    group, _ = dist.new_subgroups(2)
    options = {"group": group, "exchange": hmoe.Exchange(timeout=2, windows=False)}
    if call == "all_to_all":
        exchange = partial(hmoe.all_to_all, hmoe.Communicator(**options))
    else:
        dispatcher = hmoe.Dispatcher(experts=2, top_k=1, hidden=8, **options)
        exchange = partial(hmoe.dispatch, dispatcher.plan(torch.tensor([[0], [1]]), torch.ones(2, 1)))
    rows = torch.ones(2, 8)
    memory, early = StorageWeakRef(rows.untyped_storage()), group.rank() == 0
    if early:
        with pytest.raises(TimeoutError):
            exchange(rows)
        del rows
        gc.collect()
    kept = not memory.expired()
    dist.barrier()
    if not early:
        assert torch.equal(exchange(rows), torch.ones(2, 8))
        del rows
    deadline = time.monotonic() + 30
    while not memory.expired() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert kept and memory.expired()


@pytest.mark.parametrize("windows", [True, False])
def test_two_dispatchers_on_one_group_with_calls_in_flight_together(windows):
    options = {"experts": 4, "top_k": 2, "hidden": 8, "exchange": hmoe.Exchange(windows=windows)}
    dispatchers = [hmoe.Dispatcher(**options) for _ in range(2)]

    def run_layers(which):
        generator = torch.Generator().manual_seed(2 * dist.get_rank() + which)
        time.sleep(0.2 * ((dist.get_rank() + which) % 2))  # so that the ranks begin them in different orders
        for _ in range(10):
            tokens = torch.randn(5, 8, generator=generator)
            ids, weights = hmoe.route(torch.randn(5, 4, generator=generator), 2, hmoe.MIXTRAL)
            plan = dispatchers[which].plan(ids, weights)
            output = hmoe.combine(plan, hmoe.dispatch(plan, tokens) * dist.get_rank())
            assert_close(output, tokens * (weights * ids).sum(1, keepdim=True))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_layers, range(2)))
