"""`python -m tfmcert_suites.studies.reruns`: an unchanged model, gated 20 times by different routes."""

import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice, product
from pathlib import Path

from tfmcert.gate.judging import gate
from tfmcert.models.registry import PAPER_MODELS
from tfmcert.store.baselines import read_baseline
from tfmcert.store.folder import read_run
from tfmcert_suites.studies.markdown import print_header, print_row

RERUNS = 20
ROUTES = ('engine = "one-pass"', 'engine = "columns"', 'method = "sketch"\nproducts = 8')
THREADS = (1, 2, 3)


def _run(folder: Path, model: str, route: str, threads: int, *flags: str) -> Path:
    """Each in a process of its own."""
    folder.mkdir()
    lines = [f'models = ["{model}"]', 'datasets = ["diabetes"]', 'weights = "miniature"', "rows = 32", "contexts = 1"]
    (folder / "grid.toml").write_text("\n".join([*lines, "queries = 2", route]))
    command = [sys.executable, "-m", "tfmcert", "run", str(folder / "grid.toml"), "--out", str(folder), *flags]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_DYNAMIC": "FALSE"}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return folder


def main() -> None:
    operators = "predictions", "sensitivities", "curvature"
    print_header("model", "route", "threads", "Dask worker", "gate", *operators)
    with tempfile.TemporaryDirectory() as scratch:
        baselines = {model: read_baseline(_run(Path(scratch, model), model, ROUTES[0], 1)) for model in PAPER_MODELS}
        plan = zip(cycle(PAPER_MODELS), cycle(product(THREADS, ROUTES)))
        for index, (model, (threads, route)) in enumerate(islice(plan, RERUNS)):
            flags = ("--workers", "1") if index % 7 == 6 else ()
            outcome = gate(read_run(_run(Path(scratch, str(index)), model, route, threads, *flags)), baselines[model])
            drift = {check.key.removeprefix("drift."): check.value for check in outcome.settings[0].checks}
            status = "passes" if outcome.passed else "FALSE ALARM"
            print_row(
                [model, route.split('"')[1], threads, "yes" if flags else "no", status, *map(drift.get, operators)]
            )


if __name__ == "__main__":
    main()
