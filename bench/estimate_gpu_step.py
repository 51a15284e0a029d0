#!/usr/bin/env python3
"""Adds up a GPU simulator's estimates for one rank's launches in one step of hmoe-dispatch.

The simulator is a command that runs a CUDA program, and with CUDASIM_COST=1 prints an estimated time
for each launch. No GPU is used, so nothing that this prints is a measurement.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field

LAUNCH = re.compile(
    r"^\[\d+,(?P<rank>\d+)\]<stderr>:cudasim: cost (?P<time>[\d.]+) us = (?P<parts>[^;]*); (?P<grid>[^;]*);"
    r".* (?P<read>\d+) read from peers, (?P<written>\d+) written to peers; [^:]*: (?P<kernel>.*)$",
    re.MULTILINE,
)


@dataclass
class Launch:
    """Two launches are equal if they could be the same one in different steps."""

    kernel: str
    grid: str
    microseconds: float = field(compare=False)
    parts: str = field(compare=False)
    link_bytes: int = field(compare=False)


def kernel_name(launch: Launch) -> str:
    return re.sub(r"^void |\w+::|<.*", "", launch.kernel)


def last_step(launches: list[Launch]) -> list[Launch]:
    """The launches at the end that repeat those before them."""
    for count in range(2, len(launches) // 2 + 1):
        if launches[-count:] == launches[-2 * count : -count]:
            return launches[-count:]
    sys.exit("The simulator printed no launches that repeat from step to step.")


def run(simulator: str, ranks: int, command: list[str]) -> list[list[Launch]]:
    """Each rank's launches in the second of two steps."""
    two_steps = [
        "--device",
        "cuda",
        "--algorithm",
        "auto",
        "-w",
        "0",
        "-n",
        "2",
        "-c",
        "0",
        "--timeout",
        "3600",
    ]
    ended = subprocess.run(
        [simulator, "mpirun", "--tag-output", "-n", str(ranks), *command, *two_steps],
        env=os.environ | {"CUDASIM_COST": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode != 0:
        sys.exit(LAUNCH.sub("", ended.stderr).strip())
    launches: dict[int, list[Launch]] = defaultdict(list)
    for line in LAUNCH.finditer(ended.stderr):
        link_bytes = int(line["read"]) + int(line["written"])
        launches[int(line["rank"])].append(
            Launch(line["kernel"], line["grid"], float(line["time"]), line["parts"], link_bytes)
        )
    return [last_step(launches[rank]) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", required=True, help="the simulator's command")
    parser.add_argument("--ranks", type=int, default=8, help="on one node; 8 by default")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="hmoe-dispatch and its flags")
    arguments = parser.parse_args()
    steps = run(arguments.simulator, arguments.ranks, arguments.command)
    for launch in steps[0]:
        print(f"{launch.microseconds:9.2f} us  {launch.parts:45} {launch.grid:20} {kernel_name(launch)}")
    totals = [sum(launch.microseconds for launch in step) for step in steps]
    link_bytes = statistics.mean(sum(launch.link_bytes for launch in step) for step in steps)
    print(
        f"estimate: {totals[0]:.1f} us on rank 0, above; {statistics.mean(totals):.1f} us on average, "
        f"and {max(totals):.1f} at most; {link_bytes / 1e6:.2f} MB over a rank's link"
    )


if __name__ == "__main__":
    main()
