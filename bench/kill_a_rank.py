#!/usr/bin/env python3
"""Starts a serving example, kills ranks with SIGKILL while it runs, and times each recovery.

    kill_a_rank.py --mpirun mpirun -- build/default/examples/mpi_serving
    kill_a_rank.py -- python examples/pytorch/serve.py

It exits 1 unless every survivor gives right outputs to the end.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator

SKIPPED = 125  # as the tests report it
JOB_SECONDS = 300  # far more than the default steps need on a busy core
LONGEST_DELAY = 0.01  # seconds, so that the kill falls anywhere in a step


class Job:
    def __init__(self, lines: Iterator[str], verbose: bool) -> None:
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

    def kill(self, rank: int, timeout: float) -> None:
        time.sleep(random.uniform(0, LONGEST_DELAY))
        os.kill(self.processes.pop(rank), signal.SIGKILL)
        killed, self._last_kill = time.monotonic(), len(self._said)
        self.await_all(rf"step \d+ on {len(self.processes)} ranks is right", self.processes)
        seconds = time.monotonic() - killed
        print(
            f"Rank {rank} killed: all outputs right after {seconds:.2f} s, with a timeout of {timeout:g} s."
        )


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpirun", help="Open MPI 4's launcher; without it the command starts its own ranks")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--kill", type=int, nargs="+", default=[2], metavar="RANK", help="one after another")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--timeout", type=float, default=2, help="seconds")
    parser.add_argument("--verbose", action="store_true", help="shows the job's output")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def command_for(given: argparse.Namespace) -> list[str]:
    if not given.mpirun:
        return [
            *given.command,
            f"--ranks={given.ranks}",
            f"--steps={given.steps}",
            f"--timeout={given.timeout}",
        ]
    version = subprocess.run([given.mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    if not re.search(r"\(Open(RTE| MPI)\) 4\.", version):
        print("Not run: only Open MPI 4 is known to go on without a process.")
        sys.exit(SKIPPED)
    launcher = [given.mpirun, "--enable-recovery", "-n", str(given.ranks)]
    return [*launcher, *given.command, str(given.steps), str(given.timeout)]


def main() -> None:
    given = read_arguments()
    with subprocess.Popen(
        command_for(given), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        assert launcher.stdout is not None
        deadline = threading.Timer(JOB_SECONDS, launcher.terminate)
        deadline.start()
        try:
            job = Job(launcher.stdout, given.verbose)
            job.await_all(r"step 1 on \d+ ranks is right", range(given.ranks))
            for rank in given.kill:
                job.kill(rank, given.timeout)
                if len(job.processes) > 1:
                    job.await_all("every expert has two replicas again", job.processes)
            job.await_all(rf"step {given.steps} on {len(job.processes)} ranks is right", job.processes)
            launcher.communicate()
        finally:
            deadline.cancel()
            launcher.terminate()  # which ends its ranks


if __name__ == "__main__":
    main()
