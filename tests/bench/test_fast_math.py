"""Under a fast-math flag, a program that routes gives the right weight or is refused by name."""

import math
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
PROGRAM = """
#include <hmoe/host/routing.hpp>
#include <iostream>

int main() try {
  float logits[] = {0.3F, 0}, weight = 0;
  std::int32_t id = 0;
  hmoe::route(hmoe::host_executor({.vectorize = false}), hmoe::gates::switch_top_1{},
              hmoe::matrix_view{logits, 1, 2}, {{&id, 1, 1}, {&weight, 1, 1}});
  std::cout << weight;
} catch (const hmoe::error& failure) {
  std::cout << failure.what();
}
"""
UNSAFE_FLAGS = [
    "-ffast-math",
    "-Ofast",
    "-ffinite-math-only",
    "-funsafe-math-optimizations",
    "-fassociative-math -fno-signed-zeros -fno-trapping-math",
    "-freciprocal-math",
]


class FastMath(unittest.TestCase):
    def outcome(self, compiler, flags):
        """The compiler's errors, or else what the program printed."""
        if shutil.which(compiler) is None:
            self.skipTest(f"no {compiler}")
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(folder, "main.cpp"), Path(folder, "main")
            source.write_text(PROGRAM)
            command = [compiler, "-std=c++20", "-O2", "-Wfatal-errors", *flags.split(), f"-I{INCLUDE}"]
            built = subprocess.run(
                [*command, source, "-o", program], capture_output=True, text=True, check=False
            )
            return built.stderr if built.returncode != 0 else subprocess.check_output([program], text=True)

    def test_gcc_is_refused(self):
        for flags in UNSAFE_FLAGS:
            self.assertIn("add -fno-fast-math", self.outcome("g++", flags), flags)

    def test_clang_is_refused_even_where_it_sets_no_macro(self):
        for flags in [*UNSAFE_FLAGS, "-fno-honor-nans"]:
            self.assertIn("add -fno-fast-math", self.outcome("clang++-19", flags), flags)

    def test_the_remedy_gives_the_right_weight(self):
        weight = float(self.outcome("clang++-19", "-ffast-math -fno-fast-math"))
        self.assertAlmostEqual(weight, 1 / (1 + math.exp(-0.3)), places=6)


if __name__ == "__main__":
    unittest.main()
