name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    name: ${{ matrix.os }}, ${{ matrix.versions.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        versions:
          - {name: oldest, python: "3.10", torch: "torch==2.6.*", llvmlite: "llvmlite==0.45.*"}
          - {name: newest, python: "3.14", torch: torch, llvmlite: llvmlite}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
          cache: pip
      - run: >-
          python -m pip install "${{ matrix.versions.torch }}" "${{ matrix.versions.llvmlite }}"
          --editable ".[dev]"
      - run: python -m pytest -n auto --dist worksteal

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make lint
