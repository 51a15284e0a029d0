"""Uses the installed libhmoe as a C program would. CTest sets HMOE_LIBDIR, HMOE_PREFIX and HMOE_CMAKE."""

import ctypes
import os
import re
import shlex
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBDIR = Path(os.environ["HMOE_LIBDIR"])
LIBRARY = LIBDIR / "libhmoe.so"
EXAMPLE = ROOT / "examples/c_layer.c"
HAS_UCX = 2
PROJECT = f"""
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES C)
find_package(hmoe REQUIRED COMPONENTS c)
add_executable(c_layer "{EXAMPLE}")
target_link_libraries(c_layer PRIVATE hmoe::c)
"""


def output_of(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Library(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_on_two_processes(self, program):
        if not ctypes.CDLL(LIBRARY).hmoe_backends() & HAS_UCX:
            self.skipTest("it builds, but there is no UCX to run it on")
        with socket.socket() as reservation:  # bound but not listening, so only rank 0 can take the port
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{reservation.getsockname()[1]}"
            ranks = [subprocess.Popen([program, address, rank, "2"], stdout=subprocess.PIPE) for rank in "01"]
            said = [rank.communicate()[0].decode() for rank in ranks]
        self.assertEqual([rank.returncode for rank in ranks], [0, 0], said)
        for rank in range(2):
            self.assertIn(f"rank {rank}: 0 of 1024 outputs are wrong", said[rank])

    def test_it_exports_the_headers_functions_and_nothing_else(self):
        exported = {
            line.split()[-1] for line in output_of("nm", "-D", "--defined-only", LIBRARY).splitlines()
        }
        declared = set(re.findall(r"\b(hmoe_\w+)\(", (ROOT / "include/hmoe/hmoe.h").read_text()))
        self.assertEqual(exported, declared)

    def test_the_example_builds_as_c99_with_pkg_config(self):
        flags = output_of("pkg-config", "--cflags", "--libs", "hmoe", PKG_CONFIG_PATH=LIBDIR / "pkgconfig")
        strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]
        program = self.folder / "c_layer"
        output_of("cc", *strict, EXAMPLE, *shlex.split(flags), f"-Wl,-rpath,{LIBDIR}", "-o", program)
        self.run_on_two_processes(program)

    def test_the_example_builds_in_a_cmake_project_without_cpp(self):
        (self.folder / "CMakeLists.txt").write_text(PROJECT)
        cmake, build = os.environ["HMOE_CMAKE"], self.folder / "build"
        output_of(cmake, "-S", self.folder, "-B", build, f"-DCMAKE_PREFIX_PATH={os.environ['HMOE_PREFIX']}")
        output_of(cmake, "--build", build)
        self.run_on_two_processes(build / "c_layer")


if __name__ == "__main__":
    unittest.main()
