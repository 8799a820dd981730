name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # PyPI's torch for Linux brings several GB of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
  PIP_CONSTRAINT: ${{ github.workspace }}/constraints.txt

jobs:
  # Each package with only what it declares, so that a missing requirement shows.
  package:
    name: ${{ matrix.package }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package: [memguard, probes, simdata, kernels, psvit, framecast]
        python: ["3.11", "3.13"]
        include:
          - package: psvit
            siblings: ../kernels
          - package: framecast
            siblings: ../kernels ../psvit
    defaults:
      run:
        working-directory: packages/${{ matrix.package }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install Tesseract
        if: matrix.package == 'framecast'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends tesseract-ocr
      - run: pip install ${{ matrix.siblings }} '.[test]'
      - run: pytest -m "not very_slow and not real_data"

  floors:
    name: ${{ matrix.package }}, on the lowest versions that it declares
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package: [memguard, probes, simdata, kernels, psvit, framecast]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python tests/stacks/check.py floors ${{ matrix.package }}

  host:
    name: The GPU script's rehearsal, on a bare host's packages
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python tests/stacks/check.py host

  repository:
    name: Lint, snapshots, and tests across packages
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python run.py lint
      - run: python run.py test tests common -m "not very_slow and not real_data"
      - name: Install each wheel into an empty environment
        run: python run.py pytest -m very_slow tests/test_install.py -k wheel
