name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        stages: ["", "mpich asan tsan headers", "packages models simulated failover", "aarch64 pytorch-oldest pytorch-tools",
                 "vllm torchtitan megatron"]
    runs-on: ubuntu-24.04
    # The image has nvcc and NCCL, so the CUDA code is compiled and linted. Its tests skip without a GPU, and the stages
    # that need the simulator or the reference cases skip too. The job's summary lists what was not run.
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      # The virtual cluster and the frameworks' tests make network namespaces.
      options: --shm-size=4g --cap-add=SYS_ADMIN --cap-add=NET_ADMIN --security-opt apparmor=unconfined
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: .ci/run ${{ matrix.stages }}

  # Set the repository's variable GPU_RUNNER to the label of a runner that has an NVIDIA GPU.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.GPU_RUNNER }}
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      options: --shm-size=4g --gpus all
    timeout-minutes: 120
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - run: nvidia-smi -L && .ci/run gpu
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: gpu-report, path: build/gpu/report }
