#!/usr/bin/env python3
"""Measures hmoe on a modelled cluster of up to 1,024 ranks, with SimGrid (Debian's libsimgrid-dev).

    simulate.py costs [--ranks 64]       ratios that should not grow with the job
    simulate.py schedules [--ranks 64]   the all-to-all's three schemes, by size
    simulate.py scaling PICTURE          a step's time against the ranks; needs matplotlib
    simulate.py run RANKS WORK:SIZE...   any work of simulated/main.cpp

The model is a full fat tree of nodes of 8 ranks. Each node has one network card of 400 Gbit/s, and a
message between nodes takes 2 us more. Inside a node a message takes 0.3 us, and moves at 20 GB/s. Posting a
send takes its rank 0.3 us. It leaves out all computing and copying, even through windows, which flatters
hierarchy; and congestion beyond fair sharing, noise, and GPUs. Every result is checked.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "bench/simulated"
PROGRAM = ROOT / "build/simulated/hmoe-simulated"
NODE_RANKS = 8
SWITCH_NODES = 16
RANK_COUNTS = [16, 32, 64, 128, 256, 512, 1024]
SCHEMES = ["flat", "rail", "leader"]
KIB = 1024
# Large enough for its bytes to count, and small enough for 1,024 ranks in one process.
EXPERT_FLOATS = 64 * KIB
MOST_BYTES = 1 << 30  # in all ranks' send buffers together: 16 MiB each on 64 ranks
MOST_PADDED_RANKS = 64  # past it, simulating so many large messages at once takes too long

SETTINGS = {
    # One address space and small stacks, or 1,024 ranks would not fit.
    "smpi/privatization": "no",
    "contexts/stack-size": "256",
    "smpi/simulate-computation": "no",
    # Plain latency and fairly shared bandwidth, without the corrections that SimGrid makes for TCP.
    "network/model": "CM02",
    "network/crosstraffic": "0",
    "network/TCP-gamma": "0",
    "surf/precision": "1e-8",
    "smpi/send-is-detached-thresh": "0",  # until the program measures
    # Only sends cost their rank any time.
    "smpi/os": "0:0.3e-6:0",
    "smpi/ois": "0:0.3e-6:0",
    "smpi/test": "0",
    "smpi/iprobe": "0",
    "smpi/wtime": "0",
    # The rivals' collectives, as an MPI chooses them for small messages.
    "smpi/alltoall": "bruck",
    "smpi/allreduce": "rdb",
}

Figures = dict[str, float]


def build() -> None:
    inputs = [*SOURCES.iterdir(), *(ROOT / "include").rglob("*.hpp")]
    if PROGRAM.exists() and all(path.stat().st_mtime < PROGRAM.stat().st_mtime for path in inputs):
        return
    PROGRAM.parent.mkdir(parents=True, exist_ok=True)
    wrapped = re.findall(r"__wrap_(\w+)", (SOURCES / "shim.cpp").read_text())
    flags = ["-std=c++20", "-O1", "-DSMPI_NO_OVERRIDE_MALLOC", f"-I{ROOT}/include", f"-I{ROOT}/bench"]
    wraps = [f"-Wl,--wrap={name}" for name in wrapped]
    subprocess.run(
        ["smpicxx", *flags, *map(str, SOURCES.glob("*.cpp")), *wraps, "-o", str(PROGRAM)], check=True
    )


def platform(nodes: int) -> str:
    per_switch = min(SWITCH_NODES, nodes // 2)
    attributes = {
        "id": "cluster",
        "prefix": "node",
        "suffix": "",
        "radical": f"0-{nodes - 1}",
        "speed": "1Gf",
        "core": NODE_RANKS,
        "topology": "FAT_TREE",
        "topo_parameters": f"2;{per_switch},{nodes // per_switch};1,{per_switch};1,1",
        "sharing_policy": "SPLITDUPLEX",
        "bw": "400Gbps",
        "lat": "0.5us",  # of each of a path's four links
        "loopback_bw": "20GBps",
        "loopback_lat": "0.3us",
    }
    cluster = " ".join(f'{name}="{value}"' for name, value in attributes.items())
    return (
        '<?xml version="1.0"?>\n<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">\n'
        f'<platform version="4.1"><zone id="all" routing="Full"><cluster {cluster}/></zone></platform>\n'
    )


def simulate(ranks: int, works: Iterable[str]) -> Figures:
    """Each work is NAME:SIZE, and names its figure. Times are in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "platform.xml").write_text(platform(ranks // NODE_RANKS))
        Path(folder, "hosts").write_text("".join(f"node{rank // NODE_RANKS}\n" for rank in range(ranks)))
        command = ["smpirun", "-np", str(ranks), "-platform", "platform.xml", "-hostfile", "hosts"]
        command += ["--log=root.thres:error", *(f"--cfg={name}:{value}" for name, value in SETTINGS.items())]
        command += [str(PROGRAM), *(word for work in works for word in work.split(":"))]
        output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {name: float(value) for name, value in map(str.split, output.splitlines())}


def print_costs(ranks: int) -> None:
    pairs = {
        "a planned one-token step with replicas, over one without": ("planned-replicas:1", "planned:1"),
        "the shared path over a two-level MPI_Allreduce, 1 token": ("shared:1", "allreduce:1"),
        "the same, 16 tokens": ("shared:16", "allreduce:16"),
        "the same with a slice on each rail, 1 token": ("shared:1", "rail-allreduce:1"),
        "the same with a slice on each rail, 16 tokens": ("shared:16", "rail-allreduce:16"),
        "one token with fixed sizes for 16, over exact sizes": ("direct-fixed:1", "direct:1"),
        "the same, if the call gives a bound of 1": ("direct-bounded:1", "direct:1"),
        "a direct one-token step over counts and then rows in plain MPI": ("direct:1", "counts-then-rows:1"),
    }
    if ranks > MOST_PADDED_RANKS:
        pairs = {text: pair for text, pair in pairs.items() if pair[0] != "direct-fixed:1"}
    replicas = f"replicas:{EXPERT_FLOATS}"
    exchanges = [f"{name}:{KIB}" for name in (*SCHEMES, "auto", "calibrated")]
    steps = dict.fromkeys(work for pair in pairs.values() for work in pair)
    found: Figures = {}
    for work in (*steps, *exchanges, replicas, "notices:1"):  # apart, to keep the memory low
        found |= simulate(ranks, [work])
    best = min(exchanges[: len(SCHEMES)], key=lambda work: found[work])
    pairs["automatic over the best schedule, at 1 KiB a pair"] = (f"auto:{KIB}", best)
    pairs["the same after calibrate()"] = (f"calibrated:{KIB}", best)
    print(f"| simulated, on {ranks} ranks | figure | times, us |\n|---|---|---|")
    for text, (ours, other) in pairs.items():
        print(f"| {text} | {found[ours] / found[other]:.2f} | {found[ours]:.1f} and {found[other]:.1f} |")
    for call, text in (
        ("move", "sends to other nodes in move_experts"),
        ("sum", "receives from them in sum_replicas"),
    ):
        copies, time = found[f"{replicas}:{call}:copies"], found[f"{replicas}:{call}"]
        print(f"| the most copies of an expert that a rank {text} | {copies:.0f} | {time:.1f} |")
    print(f"| notices after one rank is lost | {found['notices:1']:.0f} | |")


def print_schedules(ranks: int) -> None:
    names = [*SCHEMES, "auto", "calibrated"]
    print(
        f"| bytes a pair; simulated us on {ranks} ranks | {' | '.join(names)} |\n|{'---|' * (1 + len(names))}"
    )
    size = 16
    while size * ranks * ranks <= MOST_BYTES:
        found = simulate(ranks, [f"{name}:{size}" for name in names])
        print(f"| {size} | {' | '.join(f'{time:.1f}' for time in found.values())} |", flush=True)
        size *= 4


def draw_scaling(picture: Path, most_ranks: int) -> None:
    from matplotlib.figure import Figure  # only this command needs it

    panels = {
        "each rank has its own token": {
            "planned:1": "hmoe, planned",
            "direct:1": "hmoe, direct",
            "counts-then-rows:1": "MPI: counts, then rows",
        },
        "all ranks share one token": {
            "shared:1": "hmoe, shared",
            "allreduce:1": "MPI: all-reduce by leaders",
            "rail-allreduce:1": "MPI: all-reduce by rails",
        },
    }
    counts = [ranks for ranks in RANK_COUNTS if ranks <= most_ranks]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False, sharey=True)[0], panels.items(), strict=True
    ):
        for work, label in lines.items():
            times = [simulate(ranks, [work])[work] for ranks in counts]
            print(
                label,
                *(f"{ranks}: {time:.1f} us" for ranks, time in zip(counts, times, strict=True)),
                sep="; ",
                flush=True,
            )
            axes.plot(counts, times, ".-" if "hmoe" in label else ".--", label=label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.set(title=title, xlabel="ranks, in nodes of 8", ylabel="dispatch and combine, simulated µs")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.axes[0].set_ylim(bottom=0)
    figure.suptitle("Simulated with SimGrid: one decoding step at DeepSeek-V3's shape")
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("costs", "schedules"):
        commands.add_parser(name).add_argument("--ranks", type=int, choices=RANK_COUNTS, default=64)
    scaling = commands.add_parser("scaling")
    scaling.add_argument("picture", type=Path)
    scaling.add_argument("--ranks", type=int, choices=RANK_COUNTS, default=RANK_COUNTS[-1], help="the most")
    run = commands.add_parser("run")
    run.add_argument("ranks", type=int, choices=RANK_COUNTS)
    run.add_argument("works", nargs="+", metavar="WORK:SIZE")
    given = parser.parse_args()
    if not shutil.which("smpicxx"):
        sys.exit("SimGrid was not found; install libsimgrid-dev.")
    try:
        build()
        if given.command == "costs":
            print_costs(given.ranks)
        elif given.command == "schedules":
            print_schedules(given.ranks)
        elif given.command == "scaling":
            draw_scaling(given.picture, given.ranks)
        else:
            for name, value in simulate(given.ranks, given.works).items():
                print(name, value)
    except subprocess.CalledProcessError as failure:
        sys.exit(f"{failure.cmd[0]} failed with status {failure.returncode}.")


if __name__ == "__main__":
    main()
