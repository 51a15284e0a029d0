"""Gives the last rank of a job another program, flag or file. CTest sets HMOE_BIN and HMOE_MPIEXEC."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from array_files import save

BIN = Path(os.environ["HMOE_BIN"])
MPIEXEC = os.environ.get("HMOE_MPIEXEC")
ALLTOALL = "hmoe-alltoall -b 8 -e 8 -n 1"
DISPATCH = "hmoe-dispatch --hidden 8 -n 1"


@unittest.skipUnless(MPIEXEC, "built without MPI")
class Disagreement(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        for name, top_k, logits in (
            ("a", 1, [1, 2, 3, 4]),
            ("same", 1, [1, 2, 3, 4]),
            ("logits", 1, [1, 2, 4, 3]),
            ("top_k", 2, [1, 2, 3, 4]),
        ):
            (self.folder / name).mkdir()
            settings = {"source": name, "experts": 2, "top_k": top_k, "gate": {"score": "softmax"}}
            (self.folder / name / "case.json").write_text(json.dumps(settings))
            save(self.folder / name / "logits.npy", (2, 2), logits)

    def start(self, first, last):
        # Open MPI would wait a second before it ends a job that has failed.
        environment = os.environ | {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
        groups = []
        for ranks, command in ("2", first), ("1", last):
            program, *flags = command.split()
            if not (BIN / program).exists():
                self.skipTest(f"{program} was not built")
            groups += [":", "-n", ranks, BIN / program, *flags]
        return subprocess.run(
            [MPIEXEC, *groups[1:]],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def refuses(self, *cases):
        for first, last, phrase in cases:
            with self.subTest(last):
                done = self.start(first, last)
                self.assertEqual((done.returncode, done.stdout), (2, ""), done.stderr)
                self.assertEqual(done.stderr.count("hmoe: "), 1, done.stderr)
                self.assertIn(phrase, done.stderr)

    def test_different_flags(self):
        self.refuses(
            (f"{DISPATCH} --top-k 2", f"{DISPATCH} --top-k 3", "top_k: 2 on ranks 0 and 1, 3 on rank 2"),
            (ALLTOALL, f"{ALLTOALL} -w 9", "warmup: 5 on ranks 0 and 1, 9 on rank 2"),
            (ALLTOALL, f"{ALLTOALL} --transport threads", "disagree on transport"),
            (ALLTOALL, f"{ALLTOALL} --json report", "disagree on --json"),
            ("hmoe-doctor", "hmoe-doctor --algorithm rail", "disagree on algorithm"),
            ("hmoe-replay a", "hmoe-replay a --combine by-choice", "disagree on combine"),
        )

    def test_different_programs(self):
        self.refuses(
            (ALLTOALL, "hmoe-doctor", "hmoe-alltoall on ranks 0 and 1, hmoe-doctor on rank 2"),
            (ALLTOALL, "hmoe-kernels --quick", "hmoe-kernels on rank 2"),
            (ALLTOALL, "hmoe-alltoall --help", "hmoe-alltoall --help on rank 2"),
        )

    def test_bad_usage_on_some_ranks(self):
        self.refuses(
            (ALLTOALL, f"{ALLTOALL} --timeout -1", "on rank 2, timeout is -1"),
            ("hmoe-replay .", "hmoe-replay a", "on ranks 0 and 1, ./case.json cannot be read"),
        )

    def test_different_files(self):
        recorded = f"{DISPATCH} --top-k 1 --logits"
        self.refuses(
            ("hmoe-replay a", "hmoe-replay logits", "disagree on the case's logits"),
            ("hmoe-replay a", "hmoe-replay top_k", "disagree on the case's case.json"),
            (f"{recorded} a/logits.npy", f"{recorded} logits/logits.npy", "disagree on logits"),
        )

    def test_the_same_job_in_other_words(self):
        for first, last, output in (
            ("hmoe-replay a --out out", "hmoe-replay same --timeout 100 --threads 2", "out/ids.npy"),
            (f"{DISPATCH} --model mixtral --json report", f"{DISPATCH} --experts 8 --top-k 2", "report"),
        ):
            with self.subTest(last):
                done = self.start(first, last)
                self.assertEqual(done.returncode, 0, done.stderr)
                self.assertTrue((self.folder / output).exists())
        self.assertEqual(self.start("hmoe-doctor --help", "hmoe-doctor -h").stdout.count("Usage:"), 1)


if __name__ == "__main__":
    unittest.main()
