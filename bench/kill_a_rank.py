#!/usr/bin/env python3
"""Starts a serving example, kills or stops ranks while it runs, and times each recovery.

    kill_a_rank.py --mpirun mpirun -- build/default/examples/mpi_serving
    kill_a_rank.py --layout 2,2 --kill 2 --then-kill 3 3.0 -- build/default/examples/mpi_serving
    kill_a_rank.py --ucx --restart --kill 2 0 -- build/default/examples/ucx_serving
    kill_a_rank.py -- python examples/pytorch/serve.py

It exits 1 unless every survivor gives right outputs to the end, and the job then ends well.
With --restart the job has no last step, and is stopped once the last restarted rank serves.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

SKIPPED = 125  # as the tests report it
JOB_SECONDS = 300  # far more than the default steps need on a busy core
LONGEST_DELAY = 0.01  # seconds, so that the kill falls anywhere in a step
HERE = Path(__file__).resolve().parent


def descendant(ancestor: int, own_id: int) -> int | None:
    """Our id of the process that knows itself as `own_id`, which differs inside the virtual cluster."""
    parents, matches = {}, []
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
            parents[int(fields["Pid"])] = int(fields["PPid"])
            if int(fields["NSpid"].split()[-1]) == own_id:
                matches.append(int(fields["Pid"]))

    def is_ours(process: int) -> bool:
        return process == ancestor or (process in parents and is_ours(parents[process]))

    return next(filter(is_ours, matches), None)


class Job:
    def __init__(self, launcher: int, lines: Iterator[str], verbose: bool) -> None:
        self._launcher = launcher
        self._lines = lines
        self._verbose = verbose
        self._said = ""
        self._last_kill = 0  # a position in what it said
        self.processes: dict[int, int] = {}  # of the ranks that are alive

    def await_all(self, pattern: str, ranks: Iterable[int]) -> None:
        """Reads until each of the ranks has printed a line that matches, since the last kill."""
        for rank in ranks:
            while not re.search(rf"^rank {rank}: {pattern}", self._said[self._last_kill :], re.MULTILINE):
                line = next(self._lines, "")
                self._said += line
                if not line or "WRONG" in line:
                    sys.exit(f"{self._said}The job went wrong before rank {rank} said: {pattern}")
                if self._verbose:
                    print(line, end="", flush=True)
                if started := re.match(r"rank (\d+) is process (\d+)", line):
                    self.processes[int(started[1])] = int(started[2])

    def signal(self, rank: int, which: signal.Signals) -> None:
        process = descendant(self._launcher, self.processes[rank])
        if process is None:
            sys.exit(f"{self._said}Rank {rank} has gone.")
        os.kill(process, which)

    def kill(self, rank: int, second: list[float] | None) -> None:
        """`second` is another rank, and the seconds after which it is killed too."""
        time.sleep(random.uniform(0, LONGEST_DELAY))
        killed = time.monotonic()
        for victim, delay in [(rank, 0.0), *([(int(second[0]), second[1])] if second else [])]:
            time.sleep(delay)
            self.signal(victim, signal.SIGKILL)
            del self.processes[victim]
        self.await_recovery(f"Rank {rank} killed", killed)

    def stop(self, rank: int, seconds: float) -> None:
        time.sleep(random.uniform(0, LONGEST_DELAY))
        stopped = time.monotonic()
        self.signal(rank, signal.SIGSTOP)
        time.sleep(seconds)
        self.signal(rank, signal.SIGCONT)
        self.await_recovery(f"Rank {rank} stopped for {seconds:g} s", stopped)

    def restart(self, ranks: list[int], start: Callable[[int], None]) -> None:
        """One at a time, so that the number of members is known. Rank 0 lets the others in."""
        for rank in sorted(ranks):
            started = time.monotonic()
            start(rank)
            self.processes[rank] = 0  # until it says
            self.await_recovery(f"Rank {rank} restarted", started)

    def await_recovery(self, fault: str, since: float) -> None:
        self._last_kill = len(self._said)
        self.await_all(rf"step \d+ on {len(self.processes)} ranks is right", self.processes)
        print(f"{fault}: all outputs right after {time.monotonic() - since:.2f} s.")
        if len(self.processes) > 1:
            self.await_all("every expert has two replicas again", self.processes)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpirun", help="Open MPI 4's launcher; without it the command starts its own ranks")
    parser.add_argument("--ucx", action="store_true", help="starts each rank with an address, on loopback")
    parser.add_argument("--restart", action="store_true", help="with --ucx, starts each killed rank again")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layout", help="runs the ranks on these nodes of vcluster instead, such as 2,2")
    parser.add_argument("--stop", type=float, nargs=2, metavar=("RANK", "SECONDS"), help="before any kill")
    parser.add_argument("--kill", type=int, nargs="*", default=[2], metavar="RANK", help="one after another")
    parser.add_argument(
        "--then-kill", type=float, nargs=2, metavar=("RANK", "SECONDS"), help="so long after the last kill"
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--timeout", type=float, default=2, help="seconds")
    parser.add_argument("--verbose", action="store_true", help="shows the job's output")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    if given.restart and not given.ucx:
        parser.error("--restart needs --ucx")
    if given.layout:
        given.ranks = sum(map(int, given.layout.split(",")))
    return given


def command_for(given: argparse.Namespace) -> list[str]:
    if not given.mpirun and not given.layout:
        return [
            *given.command,
            f"--ranks={given.ranks}",
            f"--steps={given.steps}",
            f"--timeout={given.timeout}",
        ]
    mpirun = given.mpirun or "mpirun"
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    if not re.search(r"\(Open(RTE| MPI)\) 4\.", version):
        print("Not run: only Open MPI 4 is known to go on without a process.")
        sys.exit(SKIPPED)
    os.environ["OMPI_MCA_orte_allowed_exit_without_sync"] = "1"
    launcher = [mpirun, "-n", str(given.ranks)]
    if given.layout:
        launcher = [str(HERE / "vcluster"), "--layout", given.layout, "--"]
    return [*launcher, str(HERE / "hmoe-survivable"), *given.command, str(given.steps), str(given.timeout)]


def cause_faults(job: Job, given: argparse.Namespace, start_again: Callable[[int], None] | None) -> None:
    job.await_all(r"step 1 on \d+ ranks is right", range(given.ranks))
    if given.stop:
        job.stop(int(given.stop[0]), given.stop[1])
    for rank in given.kill:
        job.kill(rank, given.then_kill if rank == given.kill[-1] else None)
        if start_again:
            job.restart([lost for lost in range(given.ranks) if lost not in job.processes], start_again)
    if not start_again:
        job.await_all(rf"step {given.steps} on {len(job.processes)} ranks is right", job.processes)


def run_without_launcher(given: argparse.Namespace) -> None:
    from_ranks, to_us = os.pipe()
    started: dict[int, subprocess.Popen[bytes]] = {}

    def start(rank: int) -> None:
        if rank in started:
            started[rank].wait()  # its port is free only then
        words = [address, rank, given.ranks, sys.maxsize if given.restart else given.steps, given.timeout]
        started[rank] = subprocess.Popen(
            [*given.command, *map(str, words)],
            stdout=to_us,
            stderr=to_us,
            env={**os.environ, "UCX_NET_DEVICES": "lo"},
        )
        threading.Thread(target=watch, args=[started[rank]], daemon=True).start()

    def watch(process: subprocess.Popen[bytes]) -> None:
        if process.wait() not in (0, -signal.SIGKILL):
            os.write(to_us, b"WRONG: a rank has failed.\n")

    def end_all() -> None:
        for process in started.values():
            process.kill()
            process.wait()

    with socket.socket() as reservation, open(from_ranks) as lines:
        # Bound but not listening, it keeps the port from all but rank 0.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        deadline = threading.Timer(JOB_SECONDS, os.write, [to_us, b"WRONG: the job took too long.\n"])
        deadline.start()
        try:
            for rank in range(given.ranks):
                start(rank)
            job = Job(os.getpid(), lines, given.verbose)
            cause_faults(job, given, start if given.restart else None)
            if not given.restart:
                sys.exit(any(started[rank].wait(JOB_SECONDS) for rank in job.processes))
        finally:
            deadline.cancel()
            end_all()


def run_with_launcher(given: argparse.Namespace) -> None:
    with subprocess.Popen(
        command_for(given), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        assert launcher.stdout is not None
        deadline = threading.Timer(JOB_SECONDS, launcher.terminate)
        deadline.start()
        try:
            cause_faults(Job(launcher.pid, launcher.stdout, given.verbose), given, None)
            launcher.communicate()
            if given.mpirun or given.layout:
                sys.exit(launcher.returncode)
        finally:
            deadline.cancel()
            launcher.terminate()  # which ends its ranks


def main() -> None:
    given = read_arguments()
    (run_without_launcher if given.ucx else run_with_launcher)(given)


if __name__ == "__main__":
    main()
