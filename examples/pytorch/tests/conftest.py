"""Tests marked `four_ranks` run in one torchrun job, which the first of them starts."""

import functools
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from hmoe_torch.ops.engine import Engine, live_engines

RANKS = 4
JOB_SECONDS = 1800  # several times what all model types need on two busy cores
GROUP_SECONDS = 120  # so that a collective call which one rank missed fails its test, and does not hang
REPORTS = os.environ.get("HMOE_TEST_REPORTS")  # a folder, set only inside the job

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["UCX_NET_DEVICES"] = "lo"


def torchrun(ranks, *arguments, **environment):
    """Returns the finished job, with both of its streams in `stdout`."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=JOB_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # which, unlike a kill, lets torchrun end its ranks
            output, _ = job.communicate()
    return subprocess.CompletedProcess(command, job.returncode, output)


@pytest.fixture(name="torchrun")
def torchrun_fixture():
    return torchrun


@pytest.fixture
def shared_folder(request):
    """The same empty folder on every rank of the job."""
    if not REPORTS:
        return None  # the test runs in the job, not here
    folder = Path(REPORTS, re.sub(r"\W", "_", request.node.nodeid))
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def calls_made(monkeypatch):
    """Gains "planned", "direct", "tokens" or "shared" whenever a dispatcher starts such a call."""
    calls, start = [], Engine.start

    def recorded(engine, channel, attempt, *arguments):
        calls.append(attempt.path)
        return start(engine, channel, attempt, *arguments)

    monkeypatch.setattr(Engine, "start", recorded)
    return calls


@pytest.fixture(autouse=True)
def no_earlier_dispatchers():
    """One that an earlier test's traceback holds could seem to fit this test's experts."""
    gc.collect()
    gc.freeze()  # so that the next collection need not walk what this test has imported
    live_engines.clear()


@functools.cache
def run_marked_tests(session):
    """Returns the job, and each rank's report of each test that it finished."""
    root = session.config.rootpath
    tests = [f"{root}/{item.nodeid}" for item in session.items if item.get_closest_marker("four_ranks")]
    with tempfile.TemporaryDirectory() as folder:
        options = ["-xq", "-pno:cacheprovider", f"--rootdir={root}"]
        job = torchrun(RANKS, "-m", "--", "pytest", *options, *tests, HMOE_TEST_REPORTS=folder)
        lines = [line for file in Path(folder).glob("*.reports") for line in file.read_text().splitlines()]
    return job, [json.loads(line) for line in lines]


def pytest_pyfunc_call(pyfuncitem):
    if REPORTS or not pyfuncitem.get_closest_marker("four_ranks"):
        return None
    job, all_reports = run_marked_tests(pyfuncitem.session)
    reports = [report for report in all_reports if report["test"] == pyfuncitem.nodeid]
    for report in reports:
        if report["outcome"] != "passed":
            pytest.fail(f"On rank {report['rank']}:\n{report['text']}", pytrace=False)
    if len(reports) != RANKS or (job.returncode != 0 and all(r["outcome"] == "passed" for r in all_reports)):
        pytest.fail(f"The job ended early, or badly:\n{job.stdout}", pytrace=False)
    return True


def pytest_sessionstart():
    if REPORTS:
        dist.init_process_group("gloo", timeout=timedelta(seconds=GROUP_SECONDS))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and "HMOE_SLOW_TESTS" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="the stage pytorch-oldest runs it"))


def pytest_collection_finish():
    gc.freeze()  # so that a collection need not walk PyTorch and transformers


def pytest_runtest_logreport(report):
    if REPORTS and report.when == "call":
        rank = dist.get_rank()
        entry = {"test": report.nodeid, "rank": rank, "outcome": report.outcome, "text": report.longreprtext}
        with Path(REPORTS, f"{rank}.reports").open("a") as file:
            print(json.dumps(entry), file=file)


def pytest_sessionfinish(exitstatus):
    gc.unfreeze()
    if REPORTS and exitstatus == 0:
        dist.barrier()
        dist.destroy_process_group()
