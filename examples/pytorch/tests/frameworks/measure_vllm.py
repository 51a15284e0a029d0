"""Prints the trained Granite's speed and memory on two ranks, with hmoe and with plain tensor parallelism.

.ci/framework vllm python examples/pytorch/tests/frameworks/measure_vllm.py [SETUP...]
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from vllm_server import GRANITE, serve

PROMPT, NEW_TOKENS, REPEATS = 16, 32, 3
SETUPS = {
    "plain-tensor": "--tensor-parallel-size 2",
    "hmoe-tensor": "--tensor-parallel-size 2 --enable-expert-parallel",
    "hmoe-data": "--data-parallel-size 2 --enable-expert-parallel",
}


def tokens_a_second(server, clients):
    prompts = [[1000 + 997 * client + 31 * place for place in range(PROMPT)] for client in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(lambda prompt: server.complete(prompt, NEW_TOKENS), prompts))
    return clients * NEW_TOKENS / (time.perf_counter() - start)


def print_row(name, server):
    one, many = (statistics.median(tokens_a_second(server, n) for _ in range(REPEATS)) for n in (1, 16))
    with tempfile.TemporaryDirectory() as folder:
        server.on_workers("note_process", folder)
        memory = max(psutil.Process(int(file.name)).memory_info().rss for file in Path(folder).iterdir())
    print(f"| {name} | {one:.1f} | {many:.1f} | {memory / 2**30:.2f} |", flush=True)


if __name__ == "__main__":
    print("| | tokens/s, 1 request | tokens/s, 16 requests | GiB a rank |\n|---|---|---|---|")
    for name in sys.argv[1:] or SETUPS:
        with serve(GRANITE, SETUPS[name], hmoe="hmoe" in name) as server:
            print_row(name, server)
