"""Runs hmoe-kernels as a user would. CTest sets HMOE_BIN."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

KERNELS = Path(os.environ["HMOE_BIN"], "hmoe-kernels")
RATIOS = {
    "gate": {"vs_top_k"},
    "gate_and_plan": {"vs_gate", "speedup"},
    "growth": {"time_growth"},
    "scaling": {"time_growth"},
    "dispatch": {"of_copy_rate"},
    "dispatch_fp8": {"of_copy_rate"},
    "combine": {"of_copy_rate"},
    "format": {"speedup"},
    "step": {"of_copy_rate"},
    "layout": {"of_copy_rate"},
}


def run(*flags):
    return subprocess.run([KERNELS, *flags], capture_output=True, text=True, timeout=120)


@unittest.skipUnless(KERNELS.exists(), "built without Google Benchmark")
class Kernels(unittest.TestCase):
    def test_every_benchmark_is_right_and_has_a_reference(self):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report")
            done = run("--quick", "--device", "host", "--json", report)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
            results = json.loads(report.read_text())["benchmarks"]
        self.assertEqual({result["name"].split("/")[0] for result in results}, set(RATIOS))
        for result in results:
            self.assertTrue(RATIOS[result["name"].split("/")[0]] & set(result), result)

    def test_memory_grows_no_faster_than_the_batch(self):
        done = run("--quick", "--device", "host", "--benchmark_filter=^growth", "--benchmark_format=json")
        results = json.loads(done.stdout)["benchmarks"]
        self.assertEqual(len(results), 2)
        for result in results:
            self.assertTrue(1 < result["memory_growth"] <= 10, result)

    def test_help_and_version(self):
        self.assertIn("of_copy_rate", run("--help").stdout)
        self.assertRegex(run("--version").stdout, r"^hmoe-kernels \d+\.\d+\.\d+")

    def test_bad_usage_names_the_cause(self):
        for cause, flags in [
            ("--quik", ["--quik"]),
            ("--iters", ["-n", "0"]),
            ("tpu", ["--device", "tpu"]),
            ("no/such/folder", ["--json", "no/such/folder/report"]),
            ("nonesuch", ["--device", "host", "--benchmark_filter=nonesuch"]),
        ]:
            with self.subTest(cause):
                done = run(*flags)
                self.assertEqual(done.returncode, 2, done.stderr)
                self.assertIn(cause, done.stderr)


if __name__ == "__main__":
    unittest.main()
