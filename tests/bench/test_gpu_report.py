"""Runs bench/gpu-report in a bundle whose programs are small shell scripts, so it needs no GPU."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu-report"
PATIENCE = 60


class GpuReport(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.bundle = Path(scratch.name).resolve()
        self.out = self.bundle / "out"
        (self.bundle / "bin").mkdir()
        shutil.copy(SCRIPT, self.bundle)
        for name in "hmoe-dispatch", "hmoe-kernels", "hmoe-test-dispatch-cuda", "ldd":
            self.program(name, "true")

    def program(self, name, body):
        path = self.bundle / "bin" / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def launch(self, *words, **environment):
        command = [self.bundle / "gpu-report", *words]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, env=os.environ | environment
        )

    def report(self):
        return (self.out / "report.md").read_text()

    def test_the_goals_and_every_path_come_before_the_planned_benchmarks(self):
        names = [name for name in self.launch("--list").stdout.split() if name != "machine"]
        self.assertEqual(names[:2], ["goal-step", "goal-copy-rate"])
        self.assertEqual(len(names), len(set(names)))
        for path in "direct", "tokens", "shared":
            for name in f"{path}-128", f"{path}-1-graph", f"{path}-nccl-graph", f"memcheck-{path}":
                self.assertLess(names.index(name), names.index("deepseek-8192"))

    def test_the_pytorch_tests_run_only_where_the_package_is_installed(self):
        (self.bundle / "pytorch").mkdir()
        self.program("python3", "exit 1")
        self.assertEqual(self.launch(self.out, "test-pytorch").returncode, 0)
        self.assertIn("test-pytorch | not run: python3 lacks", self.report())
        self.program("python3", 'echo "$@"')
        self.assertEqual(self.launch(self.out, "test-pytorch").returncode, 0)
        self.assertIn(f"-k cuda {self.bundle}/pytorch/tests/test_functions.py", self.report())

    def test_named_steps_run_alone_and_add_to_the_report(self):
        self.program("hmoe-test-dispatch-cuda", "echo a wrong row; exit 3")
        self.assertEqual(self.launch(self.out, "test-*").returncode, 1)
        self.assertEqual(self.launch(self.out, "tokens-node*").returncode, 0)
        ran = {path.stem for path in self.out.glob("*.log")}
        self.assertEqual(ran, {"test-dispatch-cuda", "tokens-node", "tokens-node-graph"})
        for line in "test-dispatch-cuda | FAILED with status 3", "a wrong row", "tokens-node | passed":
            self.assertIn(line, self.report())
        self.assertIn("shared-node | not run", self.report())
        self.launch(self.out, "--quick", "shared-node")
        self.assertIn("tokens-node | not run", self.report())

    def test_bad_usage_writes_nothing(self):
        for word in "nonesuch", "--quik", "--step-seconds":
            done = self.launch(self.out, word)
            self.assertEqual((done.returncode, self.out.exists()), (2, False))
            self.assertIn(word, done.stderr)

    def test_a_step_that_hangs_is_stopped(self):
        self.program("hmoe-kernels", "exec sleep 600")
        self.assertEqual(self.launch(self.out, "--step-seconds", "1", "goal-step").returncode, 1)
        self.assertIn("goal-step | FAILED: stopped after 1 s", self.report())

    def test_a_run_that_is_cut_short_leaves_its_report_and_no_process(self):
        self.program("hmoe-dispatch", "echo $$ >pid.new; mv pid.new pid; exec sleep 600")
        command = [self.bundle / "gpu-report", self.out, "goal-step", "direct-1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
            deadline = time.monotonic() + PATIENCE
            while not (self.out / "pid").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            so_far = self.report()
            running.send_signal(signal.SIGTERM)
        self.assertEqual(running.returncode, 1)
        self.assertIn("goal-step | passed", so_far)
        self.assertIn("direct-1 | began, and was cut short", so_far)
        self.assertFalse(Path("/proc", (self.out / "pid").read_text().strip()).exists())

    def test_the_goals_stand_beside_their_measurements(self):
        results = [
            {"name": "step/cuda/m/128/iterations:21/manual_time", "real_time": 41.5, "of_copy_rate": 0.3},
            {"name": "combine/cuda/m/8192/iterations:21/manual_time", "real_time": 9, "of_copy_rate": 0.84},
        ]
        text = json.dumps({"benchmarks": results}, indent=2)
        self.program("hmoe-kernels", f"echo '{text}' >goal-step.json")
        self.launch(self.out, "goal-step")
        self.assertIn("| step/cuda/m/128: gate, dispatch and combine | 41.5 µs | 30 µs |", self.report())
        self.assertIn("| combine/cuda/m/8192 | 84% of a copy's rate | 90% |", self.report())

    def test_only_missing_libraries_come_from_wheels(self):
        wheels = self.bundle / "site"
        for name in "__init__.py", "nccl/lib/libnccl.so.2", "cu13/lib/libcublas.so.13":
            (wheels / "nvidia" / name).parent.mkdir(parents=True, exist_ok=True)
            (wheels / "nvidia" / name).touch()
        self.program("ldd", "echo 'libnccl.so.2 => not found'; echo 'libcublas.so.13 => /lib/it (0x1)'")
        self.program("hmoe-dispatch", 'echo "$LD_LIBRARY_PATH"')
        self.launch(self.out, "direct-1", PYTHONPATH=str(wheels), LD_LIBRARY_PATH="")
        folders = (self.out / "direct-1.log").read_text().strip().split(":")
        self.assertEqual(folders, [f"{self.bundle}/lib", f"{wheels}/nvidia/nccl/lib"])


if __name__ == "__main__":
    unittest.main()
