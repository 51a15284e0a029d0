#!/usr/bin/env python3
"""Lists the tests that skipped inside the programs of CTest's latest run, whose exit codes hide them."""

import argparse
import re
import sys
from pathlib import Path

COLOUR = re.compile(r"\x1b\[[\d;]*m")
PROGRAM = re.compile(r"^\d+/\d+ Testing: (.*)$", re.MULTILINE)
GOOGLE_TEST = re.compile(
    r": Skipped\n(?P<why>.*)\n(?:(?!\[ RUN).*\n)*?\[  SKIPPED \] (?P<name>\S+?),? .*ms\)"
)
UNITTEST = re.compile(r"^ *\w+ \(__main__\.(?P<name>\S+)\).* \.\.\. skipped .(?P<why>.*).$", re.MULTILINE)


def skips_in(log: str) -> list[str]:
    _, *parts = PROGRAM.split(COLOUR.sub("", log))
    found = {
        f"{program}: {skip['name']}: {skip['why']}"
        for program, output in zip(parts[::2], parts[1::2], strict=True)
        for pattern in (GOOGLE_TEST, UNITTEST)
        for skip in pattern.finditer(output)
    }
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder in which CTest ran")
    parser.add_argument("--only", metavar="REASON", help="fail if a test skipped for any other reason")
    given = parser.parse_args()
    # The log has a temporary name until CTest ends.
    log = max(given.build.glob("Testing/Temporary/LastTest.log*"), key=lambda path: path.stat().st_mtime)
    skips = skips_in(log.read_text(errors="replace"))
    if given.only is not None:
        skips = [skip for skip in skips if not skip.endswith(f": {given.only}")]
    if skips:
        print(f"\n{len(skips)} tests skipped inside their programs:", *skips, sep="\n  ")
    sys.exit(bool(skips) and given.only is not None)


if __name__ == "__main__":
    main()
