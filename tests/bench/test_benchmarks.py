"""Runs hmoe-alltoall and hmoe-dispatch as a user would. CTest sets HMOE_BIN, HMOE_UCX and HMOE_MPIEXEC."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from array_files import bfloat16_bits, save, save_bfloat16

BIN = Path(os.environ["HMOE_BIN"])
BENCH = Path(__file__).parents[2] / "bench"
MPIEXEC = os.environ.get("HMOE_MPIEXEC")
THREADS = "--transport threads --layout 2,2"
SMALL = "--experts 10 --top-k 3 --hidden 136 --tokens 21 -n 1 -w 1"


def run(tool, flags, launcher=()):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [*launcher, BIN / tool, *flags.split(), "--json", report]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return done, json.loads(report.read_text()) if report.exists() else None


class Tool(unittest.TestCase):
    def report(self, flags, launcher=()):
        self.done, report = run(self.tool, flags, launcher)
        self.assertEqual(self.done.returncode, 0, self.done.stdout + self.done.stderr)
        self.assertEqual({result["wrong"] for result in report["results"]}, {0})
        return report

    def refuses(self, flags, phrase):
        done, report = run(self.tool, f"{THREADS} {flags}")
        self.assertEqual((done.returncode, report), (2, None), done.stderr)
        self.assertEqual(done.stderr.count(phrase), 1, done.stderr)

    def draws(self, flags):
        # A distribution's matplotlib is only for its own Python.
        for python in filter(shutil.which, [sys.executable, "/usr/bin/python3"]):
            if subprocess.run([python, "-c", "import matplotlib"], capture_output=True).returncode == 0:
                break
        else:
            self.skipTest("no matplotlib")
        with tempfile.TemporaryDirectory() as folder:
            report, picture = Path(folder, "report.json"), Path(folder, "picture.png")
            report.write_text(json.dumps(self.report(flags)), encoding="utf-8-sig")
            subprocess.run([python, BENCH / "plot.py", report, picture, "--title", "$^$"], check=True)
            self.assertEqual(picture.read_bytes()[:4], b"\x89PNG")


class AllToAll(Tool):
    tool = "hmoe-alltoall"
    sweep = "-b 8 -e 128K -f 128 -n 1 -w 1 --algorithm native,flat,leader,rail,auto"

    def test_every_algorithm_at_every_size(self):
        results = self.report(f"{THREADS} {self.sweep}")["results"]
        self.assertEqual([result["bytes"] for result in results], [8] * 5 + [1024] * 5 + [131072] * 5)

    @unittest.skipUnless(MPIEXEC, "no MPI")
    def test_under_mpirun_with_calibration(self):
        report = self.report(f"--layout 2,1 --calibrate {self.sweep}", [MPIEXEC, "-n", "3"])
        self.assertEqual(report["settings"]["layout"], [2, 1])
        self.assertIn("lowest estimate", report["results"][-1]["reason"])

    @unittest.skipUnless(os.environ.get("HMOE_UCX") == "1", "no UCX")
    def test_over_ucx_with_and_without_mpirun(self):
        for launcher in [[], [MPIEXEC, "-n", "3"]] if MPIEXEC else [[]]:
            report = self.report(f"--transport ucx --layout 2,1 {self.sweep}", launcher)
            self.assertEqual(len(report["results"]), 15)

    def test_bad_usage(self):
        self.refuses("-b 2M -e 1M", "more than -e")
        self.refuses("--algorithm baseline", "baseline")
        self.refuses("--ranks 3", "adds up to 4")

    def test_the_report_can_be_drawn(self):
        self.draws(f"{THREADS} {self.sweep}")


@unittest.skipUnless((BIN / "hmoe-dispatch").exists(), "built without OpenBLAS")
class Dispatch(Tool):
    tool = "hmoe-dispatch"
    everyone = f"{SMALL} --algorithm flat,leader,rail,auto,baseline,copy"

    def test_every_algorithm_type_and_mode(self):
        for flags in (
            "--dtype f32",
            "--dtype f16 --fixed",
            "--dtype fp8",
            "--dtype fp8 --own-rows",
            "--dtype nvfp4 --combine-dtype fp8",
            "--dtype mxfp4 --combine-dtype nvfp4 --path direct",
            "--dtype int8 --path tokens --fixed",
            "--dtype fp8-pow2 --combine-dtype mxfp8 --path shared",
            "--path tokens --own-rows",
            "--path direct --expert-width 8 --backward",
            "--path shared --expert-width 8 --backward",
            "--own-rows --expert-width 8 --backward",
            "--combine by-choice --no-windows",
        ):
            with self.subTest(flags):
                self.assertEqual(len(self.report(f"{THREADS} {self.everyone} {flags}")["results"]), 6)

    def test_network_bytes_when_every_token_picks_every_expert(self):
        flags = f"{THREADS} --experts 8 --top-k 8 --hidden 16 --tokens 5 -n 1 --algorithm baseline,flat,rail"
        one_row_per_token = 4 * 5 * 16 * 2
        sent = [result["network_bytes"] for result in self.report(flags)["results"]]
        self.assertEqual(sent, [4 * one_row_per_token, 2 * one_row_per_token, one_row_per_token])

    def test_quantised_rows_cross_the_network_at_their_formats_sizes(self):
        flags = f"{THREADS} --experts 8 --top-k 8 --hidden 256 --tokens 5 -n 1 --algorithm rail"
        result = self.report(f"{flags} --dtype nvfp4 --combine-dtype fp8")["results"][0]
        # Codes, and then scales, which are padded to 16 bytes.
        self.assertEqual(result["network_bytes"], 4 * 5 * (128 + 32))
        self.assertEqual(result["combine_network_bytes"], 4 * 5 * (256 + 16))

    @unittest.skipUnless(MPIEXEC, "no MPI")
    def test_the_rivals_in_plain_mpi(self):
        for flags in (
            "--own-rows",
            "--dtype f16 --hidden 67 --experts 2 --top-k 1",
            "--dtype f32 --expert-width 8",
        ):
            with self.subTest(flags):
                flags += " --layout 2,1 --tokens 21 -n 1 -w 1 --algorithm per-rank,allgather"
                flags += "" if "--hidden" in flags else " --experts 10 --top-k 3 --hidden 136"
                self.assertEqual(len(self.report(flags, [MPIEXEC, "-n", "3"])["results"]), 2)

    @unittest.skipUnless(MPIEXEC, "no MPI")
    def test_the_rivals_send_a_token_once_to_a_rank(self):
        flags = (
            "--layout 2,1 --experts 6 --top-k 6 --hidden 16 --tokens 5 -n 1 --algorithm per-rank,allgather"
        )
        for result in self.report(flags, [MPIEXEC, "-n", "3"])["results"]:
            # 4 ordered pairs of ranks cross the network. A choice is an id and a weight.
            self.assertEqual(result["network_bytes"], 4 * 5 * (16 * 2 + 6 * 8))
            self.assertEqual(result["combine_network_bytes"], 4 * 5 * 16 * 2)

    @unittest.skipUnless(MPIEXEC, "no MPI")
    def test_training_in_parts_under_mpirun(self):
        flags = f"--layout 2,1 {self.everyone} --expert-width 24 --parts 3 --backward"
        self.assertIn("layer_us", self.report(flags, [MPIEXEC, "-n", "3"])["results"][0])

    def test_shadows_only_a_hot_expert(self):
        flags = f"{THREADS} --experts 8 --top-k 1 --hidden 32 --tokens 512 -n 1 --expert-width 32 --backward"
        flags += " --shadow --shadow-slots 1 --flops-per-second 1e10 --bytes-per-second 1e8"
        self.assertEqual(self.report(f"{flags} --skew 4")["results"][0]["shadowed"], 1)
        self.assertEqual(self.report(flags)["results"][0]["shadowed"], 0)

    def test_replicas_flatten_zipf_routing(self):
        flags = "--transport threads --layout 4,4 --experts 64 --top-k 2 --hidden 8 --tokens 512 -n 1"
        rows = self.report(f"{flags} --skew 1.2 --replicas 16")["results"][0]["rank_rows"]
        self.assertEqual(sum(rows), 8 * 512 * 2)
        self.assertLessEqual(max(rows), 1.1 * 512 * 2)

    def test_bad_usage(self):
        self.refuses("--model gpt-9", "no model called gpt-9")
        self.refuses("--experts 4 --top-k 5", "only 4 experts")
        self.refuses("--graph", "needs --device cuda")
        self.refuses("--parts 2", "--expert-width")
        self.refuses("--path tokens --combine by-choice", "sums on each rank")
        self.refuses("--combine-dtype f32", "the experts' rows are bf16")
        self.refuses("--algorithm per-rank", "needs --transport mpi")
        self.refuses("--own-rows --expert-width 8 --parts 2", "for the plain layer")

    def test_the_report_can_be_drawn(self):
        self.draws(f"{THREADS} {self.everyone}")

    @unittest.skipUnless(MPIEXEC, "no MPI")
    def test_real_links_carry_what_the_traffic_query_says(self):
        cluster = [BENCH / "vcluster", "--layout", "2,2", "--timeout", "120", "--"]
        if subprocess.run([*cluster, "true"], capture_output=True).returncode != 0:
            self.skipTest("the virtual cluster cannot run here")
        # Start-up and TCP's retransmissions only add bytes, so the quietest of a few long runs is judged.
        iterations, counted = 20, []
        for _ in range(3):
            report = self.report(f"--model deepseek --tokens 64 -c 0 -w 0 -n {iterations}", cluster)
            counted.append(sum(map(int, re.findall(r"sent (\d+) bytes", self.done.stderr))))
        result = report["results"][0]
        predicted = sum(result[f"{step}network_bytes"] for step in ("plan_", "", "combine_"))
        per_iteration = min(counted) / iterations
        self.assertGreaterEqual(per_iteration, predicted)
        self.assertLessEqual(per_iteration, 1.03 * 2 * report["least_network_bytes"])


@unittest.skipUnless((BIN / "hmoe-dispatch").exists(), "built without OpenBLAS")
class RecordedLogits(Tool):
    tool = "hmoe-dispatch"
    small = "--hidden 16 -n 1 -w 0"
    # Of 12 experts, the first token prefers 0 and then 1, the second 4 and 5, and the third 8 and 9.
    logits = [-((expert - first) % 12) / 2 for first in (0, 4, 8) for expert in range(12)]

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.file = Path(scratch.name, "logits.npy")
        save(self.file, (1, 3, 12), self.logits)

    def test_ranks_take_consecutive_tokens_and_start_again(self):
        tensor = self.file.with_suffix(".safetensors")
        save_bfloat16(tensor, (3, 12), self.logits)
        starts = [(f"{THREADS} --logits {self.file}", []), (f"{THREADS} --logits {tensor}", [])]
        if MPIEXEC:
            starts.append((f"--layout 2,2 --logits {self.file}", [MPIEXEC, "-n", "4"]))
        for flags, launcher in starts:
            with self.subTest(flags):
                flags += f" {self.small} --top-k 2 --tokens 2 --algorithm baseline,auto"
                report = self.report(flags, launcher)
                # The ranks take tokens 0 1, 2 0, 1 2 and 0 1, and hold 3 experts each.
                self.assertEqual(report["expert_loads"], [3, 3, 0, 0, 3, 3, 0, 0, 2, 2, 0, 0])
                rows = [[0, 2, 0, 0], [2, 0, 1, 1], [0, 2, 0, 1], [2, 2, 0, 0]]
                sent = report["results"][0]["rank_to_rank_bytes"]
                for rank in range(4):
                    sent[rank][rank] = 0
                self.assertEqual(sent, [[count * 16 * 2 for count in row] for row in rows])
                self.assertEqual(report["results"][1]["rank_rows"], [6, 6, 2, 2])

    def test_the_file_sets_the_experts_and_the_model_the_rest(self):
        for flags, top_k in ("", 8), ("--model mixtral --experts 12", 2):
            settings = self.report(f"{THREADS} {self.small} --logits {self.file} {flags}")["settings"]
            keys = "experts", "top_k", "logits", "recorded_tokens"
            self.assertEqual([settings[key] for key in keys], [12, top_k, str(self.file), 3])

    def test_flags_that_conflict_with_the_file(self):
        self.refuses(f"--logits {self.file} --experts 8", "has logits for 12 experts")
        self.refuses(f"--logits {self.file} --model mixtral", "mixtral has 8 experts")
        self.refuses(f"--logits {self.file} --top-k 13", "only 12 experts")
        self.refuses(f"--logits {self.file} --skew 1", "--skew and --logits")
        before = self.file.read_bytes()
        command = [BIN / self.tool, *THREADS.split(), "--logits", self.file, "--json", self.file]
        self.assertEqual(subprocess.run(command, capture_output=True).returncode, 2)
        self.assertEqual(self.file.read_bytes(), before)

    def test_bad_files(self):
        self.refuses(f"--logits {self.file}.absent", "No such file")
        self.refuses(f"--logits {self.file.parent}", "cannot be read")
        for phrase, *array in [
            ("shape (36,)", (36,), self.logits),
            ("shape (0, 12)", (0, 12), []),
            ("truncated", (4, 12), self.logits),
            ("--top-k", (9, 4), self.logits),
            ("bits of bfloat16", (3, 12), bfloat16_bits(self.logits), "<u2"),
        ]:
            save(self.file, *array)
            self.refuses(f"--logits {self.file}", phrase)
        if MPIEXEC:
            done, _ = run(self.tool, f"--logits {self.file}", [MPIEXEC, "-n", "3"])
            self.assertEqual((done.returncode, done.stderr.count("hmoe: ")), (2, 1), done.stderr)


if __name__ == "__main__":
    unittest.main()
