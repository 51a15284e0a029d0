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
        stages: ["", "mpich asan tsan headers", "packages models simulated"]
    runs-on: ubuntu-24.04
    # The image has nvcc and NCCL, so the CUDA code is compiled and linted. Its tests skip without a GPU.
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      options: --shm-size=4g
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: .ci/run ${{ matrix.stages }}
