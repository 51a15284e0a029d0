"""Runs `vllm serve` on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import requests

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SECONDS = 1800  # four workers may compile on two busy cores
SMALL = "--max-model-len 128 --max-num-batched-tokens 256 --max-num-seqs 16 --kv-cache-memory-bytes 134217728"


class Server:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"

    def post(self, path, body, **headers):
        reply = requests.post(self.address + path, json=body, headers=headers, timeout=SECONDS)
        assert reply.ok, reply.text
        return reply

    def on_workers(self, method, *arguments):
        self.post("/collective_rpc", {"method": method, "args": [str(each) for each in arguments]})

    def complete(self, prompt, tokens, engine=None, **more):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **more}
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        return self.post("/v1/completions", body, **headers).json()["choices"][0]

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(self.address + "/health", timeout=SECONDS).ok
        return False


@contextlib.contextmanager
def serve(model, flags="", hmoe=False):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("vLLM contacts outside addresses, so run this through .ci/framework.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", str(model), "--host=127.0.0.1", f"--port={port}", "--api-server-count=1"]
    command += ["--worker-extension-cls=vllm_probe.Probe", "--no-enable-prefix-caching"]
    command += [*SMALL.split(), *flags.split()]
    environment = os.environ | {
        "HMOE_VLLM": str(int(hmoe)),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parent),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(SECONDS),
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(SECONDS),  # the first log-probabilities compile a function
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    }
    with (
        tempfile.NamedTemporaryFile("r", prefix="vllm-", suffix=".log") as log,
        open(log.name, "a") as output,
    ):
        job = subprocess.Popen(command, env=environment, stdout=output, stderr=output, preexec_fn=os.setpgrp)
        try:
            server, deadline = Server(port), time.monotonic() + SECONDS
            while not server.is_ready():
                assert job.poll() is None and time.monotonic() < deadline, "The server did not start."
                time.sleep(1)
            yield server
        except BaseException:
            print(log.read())
            raise
        finally:
            job.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # any workers that it left
            job.wait()
