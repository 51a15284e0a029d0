#!/usr/bin/env python3
"""Draws a --json report: bandwidth against size (hmoe-alltoall), or load and traffic (hmoe-dispatch).

Several reports of hmoe-dispatch give latency against tokens.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Report = dict[str, Any]

PANEL_INCHES = 3.6
BYTES_PER_MEGABYTE = 1e6


def literal(text: str) -> str:
    """matplotlib reads what is between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def draw_sweep(results: list[Report]) -> Figure:
    figure = Figure(figsize=(3 * PANEL_INCHES, PANEL_INCHES), layout="constrained")
    rate, ratio = figure.subplots(1, 2, sharex=True)
    fastest = {
        row["bytes"]: min(other["time_us"] for other in results if other["bytes"] == row["bytes"])
        for row in results
    }
    for name in dict.fromkeys(row["algorithm"] for row in results):
        rows = [row for row in results if row["algorithm"] == name]
        sizes = [row["bytes"] for row in rows]
        style = "k.--" if name == "auto" else ".-"
        rate.plot(sizes, [row["bytes"] / row["time_us"] for row in rows], style, label=literal(name))
        ratio.plot(sizes, [row["time_us"] / fastest[row["bytes"]] for row in rows], style)
    rate.set(yscale="log", ylabel="MB/s per rank")
    rate.legend()
    ratio.set(ylabel="time over the fastest")
    for axes in (rate, ratio):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("bytes in a rank's send buffer")
        axes.grid(alpha=0.3)
    return figure


def draw_layer(loads: list[float], results: list[Report]) -> Figure:
    moving = [row for row in results if any(map(any, row.get("rank_to_rank_bytes", [])))]
    figure = Figure(figsize=((1 + len(moving)) * PANEL_INCHES, PANEL_INCHES), layout="constrained")
    load, *panels = figure.subplots(1, 1 + len(moving), squeeze=False)[0]
    load.stairs(loads, fill=True)
    load.set(title="expert load", xlabel="expert", ylabel="rows")
    for axes, row in zip(panels, moving, strict=True):
        megabytes = [[size / BYTES_PER_MEGABYTE for size in sizes] for sizes in row["rank_to_rank_bytes"]]
        figure.colorbar(axes.imshow(megabytes, cmap="Blues", vmin=0), label="MB", shrink=0.7)
        axes.set(title=f"dispatch: {literal(row['algorithm'])}", xlabel="to rank", ylabel="from rank")
    return figure


def draw_latency(reports: list[Report]) -> Figure:
    """A panel for each layout of ranks, and a line for each rival and for each path of hmoe's."""
    layouts: dict[str, dict[str, dict[int, float]]] = {}
    for report in reports:
        settings = report["settings"]
        lines = layouts.setdefault("ranks by node: " + " + ".join(map(str, settings["layout"])), {})
        for row in report["results"]:
            name = f"hmoe, {settings.get('path', 'planned')}" if "chosen" in row else row["algorithm"]
            lines.setdefault(name, {})[settings["tokens"]] = row["dispatch_us"] + row["combine_us"]
    figure = Figure(figsize=(len(layouts) * PANEL_INCHES, PANEL_INCHES), layout="constrained")
    for axes, (layout, lines) in zip(
        figure.subplots(1, len(layouts), squeeze=False)[0], layouts.items(), strict=True
    ):
        for name, times in sorted(lines.items()):
            tokens = sorted(times)
            axes.plot(
                tokens,
                [times[count] for count in tokens],
                ".-" if "hmoe" in name else ".--",
                label=literal(name),
            )
        axes.set_xscale("log", base=2)
        axes.set(title=layout, yscale="log", xlabel="tokens on each rank", ylabel="dispatch and combine, µs")
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def draw(reports: list[Report]) -> Figure:
    report = reports[0]
    if len(reports) > 1:
        return draw_latency(reports)
    if "expert_loads" in report:
        return draw_layer(report["expert_loads"], report["results"])
    return draw_sweep(report["results"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf")
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    names = ", ".join(map(str, arguments.reports))
    try:
        figure = draw([json.loads(path.read_bytes()) for path in arguments.reports])
        figure.suptitle(literal(arguments.title))
        figure.savefig(arguments.picture)
    except (KeyError, TypeError) as problem:
        print(f"{names} is not a report that can be drawn: {problem!r}", file=sys.stderr)
        return 2
    except (OSError, ValueError) as problem:
        print(f"Cannot draw {names} as {arguments.picture}: {problem}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
