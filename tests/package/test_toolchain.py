"""Configures hmoe with stand-ins for old toolkits and for GPUs. CTest sets the HMOE_ variables."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

CMAKE, NVCC, PREFIX = (os.environ[f"HMOE_{name}"] for name in ("CMAKE", "NVCC", "PREFIX"))
SOURCE = Path(__file__).resolve().parents[2]
LIBRARY_ALONE = [
    "-DHMOE_WITH_MPI=OFF",
    *(f"-DHMOE_BUILD_{part}=OFF" for part in ("TOOLS", "EXAMPLES", "TESTS")),
]


def run(*command, **environment):
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | environment
    )
    return done.returncode, " ".join(done.stdout.split())


class Toolchain(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def configure(self, *options, source=SOURCE, **environment):
        return run(CMAKE, "-S", source, "-B", self.folder / "build", *LIBRARY_ALONE, *options, **environment)

    def old_toolkit(self):
        self.write("old/bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n")
        self.write("old/include/cuda_runtime.h", "")
        self.write("old/lib64/libcudart.so", "")
        return f"-DCUDAToolkit_ROOT={self.folder / 'old'}"

    def test_an_old_toolkit_is_left_out_unless_it_is_required(self):
        status, said = self.configure(self.old_toolkit())
        self.assertEqual(status, 0, said)
        self.assertRegex(said, r"is 12\.2\.140 .* nvcc 12\.4 or newer")
        self.assertIn("CUDA FALSE, NCCL FALSE", said)
        status, said = self.configure("-DHMOE_WITH_CUDA=ON")
        self.assertNotEqual(status, 0)
        self.assertIn("nvcc 12.4 or newer", said)

    def test_an_nvcc_that_fails_is_left_out(self):
        nvcc = self.write("nvcc", "#!/bin/sh\necho 'unsupported GNU version' >&2\nexit 1\n")
        status, said = self.configure(CUDACXX=str(nvcc))
        self.assertEqual(status, 0, said)
        self.assertRegex(said, "unsupported GNU version.*CUDA FALSE")

    def test_the_installed_package_refuses_old_backends(self):
        project = self.write(
            "user/CMakeLists.txt",
            "cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\n"
            "find_package(hmoe REQUIRED COMPONENTS ${PART})\n",
        ).parent
        options = [f"-DCMAKE_PREFIX_PATH={PREFIX}", "-DPART=nccl", f"-DNCCL_INCLUDE_DIR={self.folder}"]
        options += [
            f"-DNCCL_LIBRARY={self.write('libnccl.so', '')}",
            f"-DCUDAToolkit_ROOT={Path(NVCC).parents[1]}",
        ]
        for minor, works in (17, False), (18, True):
            self.write("nccl.h", f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {minor}\n#define NCCL_PATCH 1\n")
            status, said = self.configure(*options, source=project)
            self.assertEqual((status == 0, "NCCL 2.18 or newer" in said), (works, not works), said)
        status, said = self.configure("-UCUDA*", "-DPART=cuda", self.old_toolkit(), source=project)
        self.assertNotEqual(status, 0)
        self.assertIn("CUDA 12.4 or newer", said)

    def test_the_headers_refuse_an_old_nvcc(self):
        for major, minor, works in (11, 8, False), (12, 2, False), (12, 4, True), (13, 0, True):
            nvcc = ["-D__NVCC__", f"-D__CUDACC_VER_MAJOR__={major}", f"-D__CUDACC_VER_MINOR__={minor}"]
            header = SOURCE / "include/hmoe/hmoe.hpp"
            status, said = run("c++", "-std=c++20", "-M", f"-I{SOURCE}/include", *nvcc, header)
            self.assertEqual((status == 0, "nvcc 12.4 or newer" in said), (works, not works), said)

    def test_the_code_that_each_machine_gets(self):
        nvcc = self.write("nvcc", "#!/bin/sh\nprintf 'sm_%s\\n' 70 75 80 86 89 90 100\n")
        common = "75:sm_75 80:sm_80 89:sm_89 89:sm_90 89:sm_100 89:compute_89"
        for code, gpus, expected in [
            ("auto", "echo 9.0; echo 8.6; echo 9.0", "90:sm_90 86:sm_86 75:compute_75"),
            ("auto", "echo 10.3", "89:compute_89 89:sm_100 75:compute_75"),
            ("auto", "echo 12.0", "89:compute_89 75:compute_75"),
            ("auto", "echo 7.0", common),
            ("auto", "echo 'NVML library version: 580.9'; exit 18", common),
            ("common", "echo 9.0", common),
            ("local", "exit 9", "75:compute_75"),
            ("simulated", "echo 9.0", "89:compute_89"),
        ]:
            self.write("nvidia-smi", f"#!/bin/sh\n{gpus}\n")
            script = self.write(
                "flags.cmake",
                f'cmake_minimum_required(VERSION 3.22)\ninclude("{SOURCE}/cmake/hmoe-nvcc.cmake")\n'
                f'hmoe_choose_gpu_flags(flags {code})\nmessage("${{flags}}")\n',
            )
            path = f"{self.folder}:{os.environ['PATH']}"
            _, said = run(CMAKE, f"-DCMAKE_CUDA_COMPILER={nvcc}", "-P", script, PATH=path)
            flags = re.findall(r"--generate-code=arch=compute_(\d+),code=(\w+)", said)
            self.assertEqual(" ".join(map(":".join, flags)), expected, (code, gpus, said))


if __name__ == "__main__":
    unittest.main()
