# Compares each pull request with its base. Both are measured in one job, so no baseline crosses machines.
name: tfmcert

on:
  pull_request:
  # A cache that a pull request saves serves that one alone. One saved on the default branch serves them all.
  push:
    branches: [main, master]

permissions:
  contents: read

concurrency:
  group: tfmcert-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # Where pip finds tfmcert, as git+URL@COMMIT.
  TFMCERT: ""

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # For the base, and for the tags that a version may be made from.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Any pull request, a fork's too, can read this cache. It holds checkpoints alone, and no token.
      - uses: actions/cache@v5
        with:
          path: ${{ runner.temp }}/checkpoints
          key: tfmcert-checkpoints-${{ hashFiles('gate.toml') }}
      - name: Install
        run: |
          python -m pip install "tfmcert[openml] @ ${TFMCERT:?set TFMCERT at the top of this workflow}"
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
      # For a pull request, HEAD is its merge into the base, whose first parent is the base.
      - name: Compare with the base
        run: >-
          tfmcert compare tabicl-v2 .@HEAD^1 .@HEAD --grid gate.toml
          --out "$RUNNER_TEMP/comparison" --markdown "$GITHUB_STEP_SUMMARY"
        env:
          HF_HUB_CACHE: ${{ runner.temp }}/checkpoints/hub
          TABPFN_MODEL_CACHE_DIR: ${{ runner.temp }}/checkpoints/tabpfn
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: tfmcert-comparison
          path: ${{ runner.temp }}/comparison
          overwrite: true
