"""Uses the installed libhmoe as a C program would. CTest sets HMOE_LIBDIR, HMOE_PREFIX and HMOE_CMAKE."""

import ctypes
import os
import re
import shlex
import socket
import subprocess
import sys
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
# Prints the signals whose handlers change as the library is loaded.
SIGNALS_TAKEN = """
import ctypes, signal, sys
def handler(number):
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0]
for earlier in sys.argv[2:]:
    ctypes.CDLL(earlier)
signal.signal(signal.SIGHUP, print)
before = {number: handler(number) for number in signal.Signals}
ctypes.CDLL(sys.argv[1])
print(*(number.name for number in before if handler(number) != before[number]))
"""
# Prints the addresses at which a transport on loopback listens, as the kernel writes them.
LISTENERS = """
import ctypes, glob, os, sys
os.environ.pop("UCX_NET_DEVICES", None)
made = ctypes.c_void_p()
assert ctypes.CDLL(sys.argv[1]).hmoe_transport_create_ucx(b"127.0.0.1:5", 0, 1, None, ctypes.byref(made)) == 0
own = {os.path.basename(os.path.realpath(path)) for path in glob.glob("/proc/self/fd/*")}
rows = [line.split() for table in glob.glob("/proc/self/net/tcp*") for line in open(table)]
print(*{row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in own})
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

    def need_ucx(self):
        if not ctypes.CDLL(LIBRARY).hmoe_backends() & HAS_UCX:
            self.skipTest("there is no UCX to run it on")

    def run_on_two_processes(self, program):
        self.need_ucx()
        with socket.socket() as reservation:  # bound but not listening, so only rank 0 can take the port
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{reservation.getsockname()[1]}"
            ranks = [subprocess.Popen([program, address, "0", "2"], stdout=subprocess.PIPE)]
            command, named = [program, address, "1", "2"], {**os.environ, "HMOE_JOB_NAME": "other"}
            stray = subprocess.run(command, capture_output=True, text=True, env=named)
            ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE))
            said = [rank.communicate()[0].decode() for rank in ranks]
        self.assertIn("another job_name", stray.stderr)
        self.assertEqual([rank.returncode for rank in ranks], [0, 0], said)
        for rank in range(2):
            self.assertIn(f"rank {rank}: 0 of 1024 outputs are wrong", said[rank])

    def test_it_exports_the_headers_functions_and_nothing_else(self):
        exported = {
            line.split()[-1] for line in output_of("nm", "-D", "--defined-only", LIBRARY).splitlines()
        }
        declared = set(re.findall(r"\b(hmoe_\w+)\(", (ROOT / "include/hmoe/hmoe.h").read_text()))
        self.assertEqual(exported, declared)

    def test_loading_it_leaves_the_signals_alone_unless_ucx_is_told_to_take_them(self):
        self.need_ucx()
        load = (sys.executable, "-c", SIGNALS_TAKEN, LIBRARY)
        self.assertEqual(output_of(*load).split(), [])
        self.assertEqual(output_of(*load, UCX_DEBUG_SIGNO="SIGHUP").split(), ["SIGHUP"])
        self.assertIn("SIGSEGV", output_of(*load, UCX_HANDLE_ERRORS="bt").split())
        ucs = re.search(r"=> (\S*libucs\.so\S*)", output_of("ldd", LIBRARY))[1]
        self.assertNotIn("SIGHUP", output_of(*load, ucs).split())

    def test_a_job_on_loopback_listens_nowhere_else(self):
        self.need_ucx()
        self.assertEqual(output_of(sys.executable, "-c", LISTENERS, LIBRARY).split(), ["0100007F"])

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
