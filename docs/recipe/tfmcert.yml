# Compares each pull request with its base, each push with what it replaced, and each tag with the one before.
# Both sides are measured in one job, so no baseline crosses machines. Nothing is cached: any pull request, a fork's
# too, could read a cached checkpoint.
name: tfmcert

on:
  pull_request:
  push:
    branches: [main, master]
    tags: ["**"]

permissions:
  contents: read

concurrency:
  group: tfmcert-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

env:
  # Where pip finds tfmcert, as git+URL@COMMIT.
  TFMCERT: ""

jobs:
  # On small weights that need no download and no secret, so that a fork's pull request runs as any other.
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # For the base, and for the tags that a version may be made from.
          persist-credentials: false
          submodules: recursive
          lfs: false # Make it true if the model reads files that Git LFS keeps.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The runner has no GPU, and torch's CUDA build would take several GB of its disk.
      - name: Install
        run: |
          python -m pip install uv
          uv pip install --system --no-cache --compile-bytecode --torch-backend cpu \
            "tfmcert[openml] @ ${TFMCERT:?set TFMCERT at the top of this workflow}"
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
      # HEAD is the pull request's merge into its base, whose first parent is the base.
      - name: Compare with the base
        run: >-
          tfmcert compare tabicl-v2 .@HEAD^1 .@HEAD --grid gate.toml --weights miniature
          --out "$RUNNER_TEMP/comparison" --markdown "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: tfmcert-comparison
          path: ${{ runner.temp }}/comparison
          overwrite: true

  # On the weights that gate.toml names.
  branch-or-release:
    if: github.event_name == 'push' && !github.event.deleted
    runs-on: ubuntu-latest
    timeout-minutes: 360
    # Each task has a runner of its own, whose disk then holds one checkpoint.
    strategy:
      fail-fast: false
      matrix:
        task: [regression, classification]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # For the base, and for the tags that a version may be made from.
          persist-credentials: false
          submodules: recursive
          lfs: false # Make it true if the model reads files that Git LFS keeps.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The runner has no GPU, and torch's CUDA build would take several GB of its disk.
      - name: Install
        run: |
          python -m pip install uv
          uv pip install --system --no-cache --compile-bytecode --torch-backend cpu \
            "tfmcert[openml] @ ${TFMCERT:?set TFMCERT at the top of this workflow}"
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
      - name: Find the older side
        run: |
          if [ "$GITHUB_REF_TYPE" = tag ]; then OLD=$(git describe --tags --abbrev=0 HEAD^1) || OLD=HEAD^1; fi
          git cat-file -e "$OLD^{commit}" || OLD=HEAD^1
          git cat-file -e "$OLD^{commit}" || OLD=HEAD
          echo "OLD=$OLD" >> "$GITHUB_ENV"
        env:
          OLD: ${{ github.event.before }}
      - name: Compare with it
        run: >-
          tfmcert compare tabicl-v2 ".@$OLD" .@HEAD --grid gate.toml --task ${{ matrix.task }}
          --out "$RUNNER_TEMP/comparison" --markdown "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: tfmcert-comparison-${{ matrix.task }}
          path: ${{ runner.temp }}/comparison
          overwrite: true
