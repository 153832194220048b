name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The runner has no GPU, and torch's CUDA build would take several GB of its disk. `make` keeps this one.
      - name: Install torch for the CPU
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --no-cache --torch-backend cpu --constraint constraints.txt torch
      - run: .ci/run
