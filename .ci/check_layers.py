#!/usr/bin/env python3
"""Checks that each of the library's files includes only the layers below its own.

docs/architecture.md lists the layers.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMM = {"values", "core", "comm"}
ENGINES = COMM | {"all_to_all", "placement", "recovery", "dispatch", "routing"}
# What each layer under detail/ may include. "values" also stands for the public value types.
ALLOWED = {
    "values": {"values"},
    "core": {"values", "core"},
    "comm": COMM,
    "all_to_all": COMM | {"all_to_all"},
    "placement": COMM | {"placement"},
    "recovery": COMM | {"recovery"},
    "dispatch": COMM | {"all_to_all", "placement", "dispatch"},
    "routing": {"values", "core", "routing"},
    "host": ENGINES | {"host"},
    "kernels": ENGINES | {"kernels"},
    "cuda": ENGINES | {"cuda", "kernels"},
    "transport": COMM | {"cuda", "transport"},
    "compiled": ENGINES | {"host", "cuda", "kernels"},
}
PRIVATE_NAME = re.compile(
    r"hmoe/detail/|(?<![\w:])(hmoe::)?detail::|\b(backend_of|share_backend|engine_of|summary_of)\b"
)


def read_includes() -> dict[str, list[str]]:
    files = (path for folder in ("include", "kernels") for path in (ROOT / folder).rglob("*.*"))
    return {
        path.as_posix().rpartition("/hmoe/")[2]: re.findall(
            r"^#include <hmoe/(.+)>", path.read_text(), re.MULTILINE
        )
        for path in files
    }


def find_layers(includes: dict[str, list[str]]) -> dict[str, str]:
    """A public header is a value type unless it includes something that is not."""
    layers = {name: name.split("/")[1] if name.startswith("detail/") else "values" for name in includes}
    while raised := [
        name
        for name, included in includes.items()
        if layers[name] == "values"
        and not name.startswith("detail/")
        and any(layers[other] != "values" for other in included)
    ]:
        layers.update(dict.fromkeys(raised, "public"))
    return layers


def find_problems() -> list[str]:
    includes = read_includes()
    layers = find_layers(includes)
    problems = [
        f"{name} includes {other}, but {layers[name]} may not use {layers[other]}"
        for name, included in includes.items()
        for other in included
        if layers[name] not in {"public", "c"} and layers[other] not in ALLOWED[layers[name]]
    ]
    for path in (ROOT / "include/hmoe").rglob("*.*"):
        opened = re.findall(
            r"namespace (?:hmoe::)?detail \{(.*?)\}  // namespace", path.read_text(), re.DOTALL
        )
        if "detail" not in path.relative_to(ROOT).parts and any("{" in body for body in opened):
            problems.append(f"{path.relative_to(ROOT)} is public, but defines something in namespace detail")
    for path in (path for folder in ("bench", "examples") for path in (ROOT / folder).rglob("*")):
        is_source = path.suffix in {".hpp", ".cpp", ".cuh", ".cu"} and path.parent != ROOT / "bench/kernels"
        if is_source and PRIVATE_NAME.search(path.read_text()):
            problems.append(f"{path.relative_to(ROOT)} uses a private name")
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(find_problems()) or None)
