"""`python -m tfmcert_suites.studies.reruns FOLDER`: the recipe on unchanged miniatures, gated against its first run.

Each rerun is a process of its own. The packages take turns, so a study that is cut short has even counts, and the same
command resumes it.
"""

import argparse
import os
import resource
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import torch

from tfmcert.gate.judging import gate
from tfmcert.grid.recipe import recipe_grid
from tfmcert.store.baselines import read_baseline
from tfmcert.store.folder import read_run
from tfmcert_suites.studies.markdown import print_header, print_row

MODELS = ("tabicl-v2", "tabpfn-v3", "tabdpt-v1.2", "tabfm")
SWITCHES = (
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "NPY_DISABLE_CPU_FEATURES",
)
WITHOUT = {
    "AVX512": ("avx2", "AVX2", "AVX2", "Haswell", "X86_V4 AVX512_ICL AVX512_SPR"),
    "AVX2": ("default", "SSE4_2", "SSE41", "Nehalem", "X86_V3"),
}
"""The values of those switches that turn off a processor's widest vector instructions."""
WIDEST = torch.backends.cpu.get_cpu_capability()
CONDITIONS = ((2, False), (1, False), (3, True), (2, True), (3, False), (1, True))
"""Threads, and whether the widest are left on. The baseline has both 1 and True, so the least like it come first."""
SLEEPING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
"""Idle threads otherwise spin, which makes a run with more threads than free cores many times slower."""


def _run(folder: Path, name: str, threads: int, widest: bool) -> tuple[Path, str]:
    """The run's folder, and the processor time that it took."""
    out, timing = folder / name, folder / f"{name}.seconds"
    if not timing.exists():
        counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        narrower = {} if widest else dict(zip(SWITCHES, WITHOUT[WIDEST], strict=True))
        environment = os.environ | SLEEPING | counts | {"MKL_DYNAMIC": "FALSE"} | narrower
        command = [sys.executable, "-m", "tfmcert", "run", str(folder / "gate.toml"), "--out", str(out)]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, env=environment, capture_output=True)  # The gate reports a run that fails.
        timing.write_text(f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.0f}")
    return out, timing.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reruns", type=int, default=20)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    if WIDEST not in WITHOUT:
        parser.error(f"the study turns off {' or '.join(WITHOUT)}, and this processor has neither")
    print_header("model", "rerun", "threads", WIDEST, "CPU s", "gate", "nearest to its limit", "share of the limit")
    for index, (threads, widest) in enumerate(islice(cycle(CONDITIONS), arguments.reruns), 1):
        for model in arguments.models:
            folder = arguments.folder / model
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "gate.toml").write_text(recipe_grid(model, "miniature"))
            baseline, _ = _run(folder, "baseline", 1, True)
            run, seconds = _run(folder, str(index), threads, widest)
            outcome = gate(read_run(run), read_baseline(baseline))
            alone = [check for setting in gate(read_run(run)).settings for check in setting.checks]
            share, key = max(
                (
                    (check.value / check.limit, f"{setting.dataset}: {check.key}")
                    for setting in outcome.settings
                    for check in setting.checks
                    if check.value is not None and check.limit and check not in alone
                ),
                default=(0.0, "-"),
            )
            status = "passes" if outcome.passed else "FALSE ALARM"
            print_row([model, index, threads, "on" if widest else "off", seconds, status, key, share])


if __name__ == "__main__":
    main()
