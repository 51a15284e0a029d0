"""A server on Gloo that outlives its ranks. After a kill -9, the rest repeat the step with the same bits.

torchrun restarts every rank when one dies, so this is also a launcher. It writes who is left to a store.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import Tensor

import hmoe_torch as hmoe

EXPERTS, TOP_K, HIDDEN, TOKENS = 16, 4, 256, 32  # tokens on each rank
LOADS = [1.0] * EXPERTS
TWICE = hmoe.Balance(min_replicas=2)
STORE_TIMEOUT = timedelta(seconds=60)  # also for a group's start, which waits for the slowest import


def say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())  # in one piece, since the ranks share the stream


def draw(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def load(experts: list[int]) -> Tensor:
    """Stands for reading a checkpoint, which happens once. An expert scales each column by a weight."""
    return draw(0, EXPERTS, HIDDEN)[experts]


def make_dispatcher(exchange: hmoe.Exchange) -> hmoe.Dispatcher:
    return hmoe.Dispatcher(
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        summation="by_choice",  # the same bits on any ranks
        spare_slots=EXPERTS,
        exchange=exchange,
    )


def run_layer(dispatcher: hmoe.Dispatcher, weights: Tensor, request: int) -> Tensor:
    plan = dispatcher.plan(*hmoe.route(draw(2 * request, TOKENS, EXPERTS), TOP_K, hmoe.MIXTRAL))
    rows = hmoe.dispatch(plan, draw(2 * request + 1, TOKENS, HIDDEN))
    return hmoe.combine(plan, rows * weights.repeat_interleave(plan.counts, dim=0))


class Server:
    def __init__(self, name: int, port: int, given: argparse.Namespace) -> None:
        self.name, self.given = name, given  # its name is its first rank
        self.exchange = hmoe.Exchange(timeout=given.timeout, windows=not given.no_windows)
        self.alone = make_dispatcher(self.exchange)  # made before any group, so it holds every expert
        self.all_weights = load(list(range(EXPERTS)))
        self.store = dist.TCPStore("127.0.0.1", port, timeout=STORE_TIMEOUT)
        self.generation, self.members = 0, list(range(given.ranks))
        self.table = hmoe.balanced_placement(LOADS, [0] * given.ranks, TWICE)
        self.weights = load(list(self.table.experts_of_rank[name]))
        self.next: tuple[hmoe.Placement, Tensor] | None = None  # during a move
        self.step, self.version = 1, 0
        self.short_of_replicas = False
        self.join_group()

    def join_group(self) -> None:
        store = dist.PrefixStore(f"group/{self.generation}", self.store)
        rank = self.members.index(self.name)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=len(self.members), timeout=STORE_TIMEOUT
        )

    def serve(self) -> None:
        """Returns once the last request is answered. All that a failure poisons lives in here."""
        work = hmoe.WorkSignal(exchange=self.exchange)
        dispatcher = make_dispatcher(self.exchange)
        dispatcher.set_placement(self.table)
        while (step := self.await_request(work)) <= self.given.steps:
            self.answer(dispatcher, step)
            self.step = step + 1
            if self.short_of_replicas and len(self.members) >= TWICE.min_replicas:
                self.restore_replicas(dispatcher)
            self.short_of_replicas = False

    def await_request(self, work: hmoe.WorkSignal) -> int:
        """Rank 0 waits for a request. It wakes the others twice in a timeout, to show it is alive."""
        front_end, beat = dist.get_rank() == 0, self.given.timeout / 2
        idle = 0 if self.short_of_replicas else self.given.idle
        while True:
            if front_end:
                time.sleep(min(idle, beat))
            if step := work.wait(self.step if front_end and idle <= beat else 0, self.given.timeout):
                return step
            idle -= beat

    def answer(self, dispatcher: hmoe.Dispatcher, step: int) -> None:
        """Compares each output with that of one rank which holds every expert."""
        request = step * self.given.ranks + self.name
        output = run_layer(dispatcher, self.weights, request)
        right = torch.equal(output, run_layer(self.alone, self.all_weights, request))
        if not right or step in (1, self.given.steps) or self.short_of_replicas:
            verdict = "right" if right else "WRONG"
            say(f"rank {self.name}: step {step} on {len(self.members)} ranks is {verdict}")

    def restore_replicas(self, dispatcher: hmoe.Dispatcher) -> None:
        table = hmoe.rebalanced_placement(LOADS, dispatcher.nodes, self.table, TWICE)
        self.next = table, hmoe.move_experts(dispatcher, self.table, self.weights, table)
        dispatcher.set_placement(table)  # no rank gets past this until all have their new weights
        self.table, self.weights = self.next
        self.version += 1
        say(f"rank {self.name}: every expert has two replicas again")

    def regroup(self) -> None:
        """The launcher's word counts, because Gloo has no roll call, and the ranks' suspects may differ."""
        dist.destroy_process_group()
        self.generation += 1
        before, self.members = self.members, json.loads(self.store.get(f"members/{self.generation}"))
        self.join_group()
        # Some ranks may have finished the step, or the change of table, that others were in.
        state = torch.tensor([-self.step, self.version])
        dist.all_reduce(state, dist.ReduceOp.MAX)
        if state[1] > self.version and self.next is not None:
            self.table, self.weights = self.next
        self.step, self.version, self.next = -int(state[0]), int(state[1]), None
        lost = [rank for rank, name in enumerate(before) if name not in self.members]
        self.table = hmoe.placement_without(self.table, lost)
        self.short_of_replicas = True


def run_rank(name: int, port: int, given: argparse.Namespace) -> None:
    say(f"rank {name} is process {os.getpid()}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    server = Server(name, port, given)
    while True:
        try:
            server.serve()
            break
        except (TimeoutError, RuntimeError) as failure:
            if not getattr(failure, "suspects", None):
                raise
            say(str(failure))
        server.regroup()  # outside the handler, whose traceback keeps the failed objects
    dist.destroy_process_group()


def launch(given: argparse.Namespace) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the ranks end with it
    listener = socket.create_server(("127.0.0.1", 0))  # a store would else listen on every interface
    address = listener.getsockname()
    store = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    context = multiprocessing.get_context("spawn")
    alive = {
        name: context.Process(target=run_rank, args=(name, store.port, given), daemon=True)
        for name in range(given.ranks)
    }
    for process in alive.values():
        process.start()
    generation = 0
    while alive:
        ended = wait([process.sentinel for process in alive.values()])
        gone = [alive.pop(name) for name in list(alive) if alive[name].sentinel in ended]
        for process in gone:
            process.join()
        if any(process.exitcode == 1 for process in gone):
            sys.exit("A rank raised an exception.")
        if any(process.exitcode != 0 for process in gone):
            generation += 1
            store.set(f"members/{generation}", json.dumps(list(alive)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--timeout", type=float, default=10, help="seconds")
    parser.add_argument("--idle", type=float, default=0, help="seconds before each request")
    parser.add_argument("--no-windows", action="store_true", help="sends every row over Gloo")
    launch(parser.parse_args())
