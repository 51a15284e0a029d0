"""Placements, the wait for work, and a server that loses a rank."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import hmoe_torch as hmoe

ROOT = Path(__file__).resolve().parents[3]
UNEVEN = [[3, 0], [], [1, 0, 2], [0, 3]]

four_ranks = pytest.mark.four_ranks


def test_survivors_keep_their_slots_or_the_lost_experts_are_named():
    table = hmoe.Placement(4, UNEVEN)
    assert hmoe.placement_without(table, [0]) == hmoe.Placement(4, UNEVEN[1:])
    assert hmoe.placement_with(table, 1) == hmoe.Placement(4, [*UNEVEN, []])
    assert pickle.loads(pickle.dumps(table)) == table
    assert hmoe.rank_loads(torch.tensor([3, 1, 1, 2]), table) == [2, 0, 3, 2]
    with pytest.raises(ValueError, match="no replica of experts 1 and 2") as caught:
        hmoe.placement_without(table, [2])
    assert caught.value.suspects == []
    with pytest.raises(ValueError, match="expert 1 no slot"):
        hmoe.Placement(2, [[0]])


def test_the_balancer_takes_its_options():
    loads, nodes, options = [8, 1, 1, 1, 1, 1], [0, 1, 0, 1], hmoe.Balance(slots=16, min_replicas=2)
    table = hmoe.balanced_placement(loads, nodes, options)
    assert [len(held) for held in table.experts_of_rank] == [4] * 4
    for node in (0, 1):
        assert {expert for held in table.experts_of_rank[node::2] for expert in held} == set(range(6))
    assert hmoe.experts_to_move(table, hmoe.rebalanced_placement(loads, nodes, table, options)) == 0


def test_a_rebalance_reports_how_near_it_came():
    loads, nodes = [4, 4, 1, 1], [0, 0]
    for tolerance, busiest in ((0.02, 5), (1, 8)):
        table, report = hmoe.rebalanced_placement(
            loads, nodes, hmoe.Placement.even(4, 2), hmoe.Balance(tolerance=tolerance), return_report=True
        )
        assert report == hmoe.RebalanceReport(True, busiest, 5)
        assert max(hmoe.rank_loads(loads, table)) == busiest

    outcomes, nodes, options = set(), [0] * 8, hmoe.Balance(slots=40, tolerance=0)
    for seed in range(8):
        before, after = torch.rand(2, 32, generator=torch.Generator().manual_seed(seed))
        current = hmoe.balanced_placement(before, nodes, options)
        table, report = hmoe.rebalanced_placement(after, nodes, current, options, return_report=True)
        tables = table, hmoe.balanced_placement(after, nodes, options)
        busiest, from_scratch = (max(hmoe.rank_loads(after, each)) for each in tables)
        assert report == (busiest <= from_scratch, pytest.approx(busiest), pytest.approx(from_scratch))
        outcomes.add(report.within_tolerance)
    assert False in outcomes


@four_ranks
def test_weights_move_and_gradients_sum():
    rank, even, table = dist.get_rank(), hmoe.Placement.even(4, 4), hmoe.Placement(4, UNEVEN)
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8)
    for whole in (torch.arange(24).view(4, 2, 3), torch.arange(4.0).bfloat16()):
        moved = hmoe.move_experts(dispatcher, even, whole[[rank]], table)
        assert torch.equal(moved, whole[UNEVEN[rank]])
        assert torch.equal(hmoe.move_experts(dispatcher, table, moved, even), whole[[rank]])
    summed = hmoe.sum_replicas(dispatcher, table, torch.full((len(UNEVEN[rank]), 2, 3), rank + 1.0), even)
    assert torch.equal(summed, torch.full((1, 2, 3), [1.0 + 3 + 4, 3.0, 3.0, 1.0 + 4][rank]))


@four_ranks
def test_the_placement_and_the_counters_outlast_a_growth():
    rank = dist.get_rank()
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8, spare_slots=2)
    dispatcher.set_placement(hmoe.Placement(4, UNEVEN))
    assert dispatcher.local_experts == UNEVEN[rank] and dispatcher.nodes == [0] * 4
    for tokens in (12, 600):
        ids, x = torch.arange(tokens)[:, None] % 4, torch.randn(tokens, 8)
        plan = dispatcher.plan(ids, torch.ones(tokens, 1))
        factors = torch.tensor(UNEVEN[rank]).repeat_interleave(plan.counts)
        assert_close(hmoe.combine(plan, hmoe.dispatch(plan, x) * factors[:, None]), x * ids)
        assert hmoe.expert_loads(dispatcher, ids).tolist() == [tokens] * 4
    seen = dispatcher.counters()
    assert (seen.choices, seen.dropped) == (612, 0)
    received = torch.tensor(seen.rows_received)
    assert received.any() == bool(UNEVEN[rank])
    dist.all_reduce(received)
    assert received.tolist() == [612] * 4
    with pytest.raises(ValueError, match="past the last expert"):
        hmoe.expert_loads(dispatcher, torch.tensor([[9 if rank == 1 else -1]]))


@four_ranks
def test_experts_in_another_placement_are_not_saved_under_wrong_labels():
    dispatcher = hmoe.Dispatcher(experts=4, top_k=1, hidden=8)
    experts = hmoe.SwiGLUExperts(torch.ones(1, 4, 8), torch.ones(1, 8, 2), dispatcher=dispatcher)
    hmoe.place_experts(experts, hmoe.Placement(4, [[3], [2], [1], [0]]))
    with pytest.raises(ValueError, match="even placement"):
        experts.state_dict()
    hmoe.place_experts(experts, hmoe.Placement.even(4, 4))
    assert len(experts.state_dict()) == 2


@four_ranks
def test_a_wait_for_work_outlasts_its_own_and_gloos_timeouts():
    dist.barrier()
    work = hmoe.WorkSignal(dist.new_group(timeout=timedelta(seconds=2)), hmoe.Exchange(timeout=2))
    if dist.get_rank() == 1:
        time.sleep(2.5)
    assert work.wait(5 if dist.get_rank() == 1 else 0) == 5


@four_ranks
def test_a_signal_ends_a_wait_for_work():
    work = hmoe.WorkSignal(dist.new_group())
    if dist.get_rank() == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
    dist.barrier()


@four_ranks
def test_a_timeout_gives_the_absent_rank_as_data():
    ranks = hmoe.Communicator(dist.new_group(), exchange=hmoe.Exchange(timeout=2))
    if ranks.rank != 3:
        with pytest.raises(TimeoutError) as caught:
            hmoe.all_to_all(ranks, torch.ones(ranks.size))
        assert caught.value.suspects == [3]
    dist.barrier()


def test_a_server_outlives_a_killed_rank():
    driver = [
        sys.executable,
        ROOT / "bench/kill_a_rank.py",
        "--ranks=3",
        "--kill=1",
        "--steps=200",
        "--timeout=3",
    ]
    server = [sys.executable, ROOT / "examples/pytorch/serve.py"]
    run = subprocess.run([*driver, "--", *server], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
