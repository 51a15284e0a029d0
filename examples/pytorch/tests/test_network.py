"""Which transport carries host tensors between nodes, and what happens when UCX cannot, on 4 ranks."""

import importlib.util
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import hmoe_torch as hmoe
from hmoe_torch.ops import ucx
from hmoe_torch.ops.peers import Peers

TWO_NODES = (0, 0, 1, 1)

four_ranks = pytest.mark.four_ranks
needs_ucx = pytest.mark.skipif(not importlib.util.find_spec(ucx.MODULE), reason="this build has no UCX")


@pytest.fixture
def gloo_batches(monkeypatch):
    """Gains an entry for each batch that goes over the process group."""
    batches, start = [], Peers.start
    monkeypatch.setattr(Peers, "start", lambda *arguments: batches.append(1) or start(*arguments))
    return batches


def dispatcher_on(nodes=TWO_NODES, group=None, **exchange):
    exchange = hmoe.Exchange(nodes=nodes, windows=False, **exchange)
    return hmoe.Dispatcher(experts=8, top_k=2, hidden=256, group=group, exchange=exchange)


def check_a_step(dispatcher, count=3):
    """Expert e multiplies by e. Rank 0 has no tokens."""
    torch.manual_seed(dispatcher.rank)
    tokens = torch.randn(count * dispatcher.rank, 256, requires_grad=True)
    ids, weights = hmoe.route(torch.randn(len(tokens), 8), 2, hmoe.MIXTRAL)
    plan, rows = dispatcher.dispatch(ids, weights, tokens)
    factors = torch.tensor(dispatcher.local_experts).repeat_interleave(plan.counts)
    output = hmoe.combine(plan, rows * factors[:, None])
    output.sum().backward()
    slopes = (weights * ids).sum(1, keepdim=True)
    assert_close(output, tokens * slopes)
    assert_close(tokens.grad, slopes.expand_as(tokens))


def check_the_fall_back(dispatcher, gloo_batches):
    reasons = [None] * dist.get_world_size()
    dist.all_gather_object(reasons, dispatcher.why_no_ucx)
    assert set(reasons) == {dispatcher.why_no_ucx}
    gloo_batches.clear()
    check_a_step(dispatcher)
    assert gloo_batches


@four_ranks
@needs_ucx
@pytest.mark.parametrize("algorithm", ["flat", "rail"])
def test_ranks_on_two_nodes_use_ucx_alone_even_after_growing(algorithm, gloo_batches):
    dispatcher = dispatcher_on(algorithm=algorithm)
    for count in (3, 200):
        check_a_step(dispatcher, count)
        gloo_batches.clear()
        check_a_step(dispatcher, count)
        assert dispatcher.why_no_ucx == "" and not gloo_batches


@four_ranks
@needs_ucx
def test_a_communicator_of_a_sub_group_uses_ucx(gloo_batches):
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    ranks = hmoe.Communicator(pair, exchange=hmoe.Exchange(nodes=(0, 1)))
    gloo_batches.clear()
    arrived = hmoe.all_to_all(ranks, 10 * dist.get_rank() + torch.arange(2))
    assert arrived.tolist() == [10 * rank + ranks.rank for rank in dist.get_process_group_ranks(pair)]
    assert ranks.why_no_ucx == "" and not gloo_batches


@four_ranks
def test_ranks_on_one_node_do_not_load_ucx(monkeypatch, gloo_batches):
    monkeypatch.delitem(sys.modules, ucx.MODULE, raising=False)
    dispatcher = dispatcher_on(nodes=())
    assert dispatcher.why_no_ucx == "the ranks are on one node." and ucx.MODULE not in sys.modules
    check_the_fall_back(dispatcher, gloo_batches)


@four_ranks
def test_a_group_for_gpus_does_not_load_ucx(monkeypatch, gloo_batches):
    monkeypatch.delitem(sys.modules, ucx.MODULE, raising=False)
    dispatcher = dispatcher_on(group=dist.new_group(backend="cuda:gloo"))
    assert dispatcher.why_no_ucx == "the process group is only for GPUs." and ucx.MODULE not in sys.modules
    check_the_fall_back(dispatcher, gloo_batches)


@four_ranks
def test_the_job_can_make_groups_after_some_ranks_needed_a_gloo_group():
    """As when only one stage of a pipeline has experts."""
    stage = dist.new_group([0, 1], backend="cuda:gloo")
    if dist.get_rank() < 2:
        check_a_step(dispatcher_on(nodes=(), group=stage))
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group(timeout=timedelta(seconds=20)))
    assert total == 4
    # Its members now have unequal numbers of groups.
    later = dist.new_group([1, 2, 3], backend="cuda:gloo")
    if dist.get_rank() > 0:
        check_a_step(dispatcher_on(nodes=(), group=later))


@four_ranks
def test_ranks_that_disagree_on_their_nodes_all_raise():
    dispatcher_on(nodes=())  # after which those that give no nodes know that they share a host
    with pytest.raises(ValueError, match="ranks disagree"):
        hmoe.Communicator(
            exchange=hmoe.Exchange(nodes=TWO_NODES if dist.get_rank() == 1 else (), windows=False)
        )


@four_ranks
@pytest.mark.parametrize("algorithm", ["flat", "leader", "rail"])
def test_one_rank_can_turn_ucx_off_for_all(algorithm, gloo_batches):
    dispatcher = dispatcher_on(algorithm=algorithm, ucx=dist.get_rank() != 0)
    assert dispatcher.why_no_ucx == "on rank 0, Exchange has ucx=False."
    check_the_fall_back(dispatcher, gloo_batches)


@four_ranks
@needs_ucx
def test_all_use_the_process_group_if_one_rank_lacks_ucx(monkeypatch, gloo_batches):
    if dist.get_rank() == 2:
        monkeypatch.setitem(sys.modules, ucx.MODULE, None)
    dispatcher = dispatcher_on()
    assert dispatcher.why_no_ucx.startswith("on rank 2, hmoe_torch was built without UCX")
    check_the_fall_back(dispatcher, gloo_batches)


@four_ranks
@needs_ucx
@pytest.mark.parametrize(
    ("transports", "cause"), [("no-such-transport", "on rank 3, UCX failed to start"), ("self", "")]
)
def test_all_use_the_process_group_if_ucx_cannot_connect(transports, cause, monkeypatch, gloo_batches):
    """With "self", rank 3's UCX starts, but reaches nobody."""
    group = dist.new_group()
    monkeypatch.setattr(ucx, "CONNECT_SECONDS", 1)
    with monkeypatch.context() as broken:
        if dist.get_rank() == 3:
            broken.setenv("UCX_TLS", transports)
        dispatcher = dispatcher_on(group=group)
    assert "UCX could not connect" in dispatcher.why_no_ucx and cause in dispatcher.why_no_ucx
    check_the_fall_back(dispatcher, gloo_batches)
    assert dispatcher_on(group=group).why_no_ucx == dispatcher.why_no_ucx  # it does not try again


@four_ranks
@needs_ucx
def test_ucx_is_held_to_the_default_devices(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setattr(ucx, "default_devices", lambda _: "no-such-device")
    assert "UCX failed to start" in dispatcher_on(group=dist.new_group()).why_no_ucx


@four_ranks
@needs_ucx
def test_a_timeout_over_ucx_names_the_absent_rank_alone():
    exchange = hmoe.Exchange(algorithm="flat", nodes=TWO_NODES, timeout=2, windows=False)
    ranks = hmoe.Communicator(dist.new_group(), exchange=exchange)
    if ranks.rank != 3:
        with pytest.raises(TimeoutError) as caught:
            hmoe.all_to_all(ranks, torch.ones(ranks.size))
        assert caught.value.suspects == [3]
    dist.barrier()


@four_ranks
def test_a_step_over_gloo_is_one_batch_each_way(gloo_batches):
    dispatcher = dispatcher_on(algorithm="flat", ucx=False)
    check_a_step(dispatcher)  # the first call also agrees on its buffers
    gloo_batches.clear()
    inbox = dispatcher.dispatch(torch.tensor([[0, 7]]), torch.ones(1, 2), torch.ones(1, 256))
    assert torch.equal(hmoe.combine(*inbox), torch.full((1, 256), 2.0))
    assert len(gloo_batches) == 2


@four_ranks
@needs_ucx
def test_ucx_stays_off_where_gloos_device_is_unknown(monkeypatch, gloo_batches):
    if dist.get_rank() == 1:
        monkeypatch.setattr(ucx, "default_devices", lambda _: "")
    dispatcher = dispatcher_on(group=dist.new_group())
    assert dispatcher.why_no_ucx.startswith("on rank 1, no device has the host's address")
    check_the_fall_back(dispatcher, gloo_batches)


@pytest.mark.parametrize(
    ("ucxs", "gloos", "hosts", "address", "devices"),
    [
        ("mlx5_0:1", "eth1", ("a", "b"), "127.0.0.1", "mlx5_0:1"),
        ("", "eth1", ("a", "b"), "127.0.0.1", "eth1"),
        ("", "", ("a", "a"), "0.0.0.1", "lo"),
        ("", "", ("a", "b"), "127.0.0.1", "lo"),
        ("", "", ("a", "b"), "0.0.0.1", ""),
    ],
)
def test_ucx_keeps_to_gloos_network_or_to_its_host(ucxs, gloos, hosts, address, devices, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", ucxs)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloos)
    monkeypatch.setattr(ucx.socket, "gethostbyname", lambda _: address)
    assert ucx.default_devices(hosts) == devices
