"""`python -m tfmcert_suites.studies.sketch_accuracy DIR`: the sketch against a run's saved exact Hessians."""

from pathlib import Path

import numpy as np
import typer

from tfmcert.geometry.certificates import Corrections
from tfmcert.geometry.sketch import sketch
from tfmcert.measure.bench import Bench, context_for
from tfmcert.store.folder import hessians_path, read_run
from tfmcert.verdict import share_interval
from tfmcert_suites.studies.markdown import print_header, print_row


def main(folder: Path, products: int = 32, seeds: int = 10) -> None:
    """`folder` is a run with `save_hessians = true`. Each setting's first context is sketched `seeds` times."""
    print_header("setting", "X_sep share", "bound / X_sep", "share error", "X_sep share covered", "A_T share covered")
    rows = []
    for part in read_run(folder):
        setting = part.setting
        hessians = np.load(hessians_path(folder, setting, 0))
        corrections = Corrections(context_for(Bench().table(setting), setting, 0).y)
        tangent, a_t, x_sep = np.array([corrections.norms(H) for H in hessians]).T
        truth = np.array([np.mean((x_sep / a_t) ** 2), np.mean((a_t / tangent) ** 2)])
        trials = []
        for seed in range(seeds):
            generator = np.random.default_rng(seed)
            sketches = [sketch(corrections, H.__matmul__, products, generator) for H in hessians]
            estimates = [result.estimate for result in sketches if result.estimate]
            shares = np.mean([[(e.x_sep / e.a_t) ** 2, (e.a_t / e.tangent_norm) ** 2] for e in estimates], axis=0)
            errors = np.linalg.norm([[e.x_sep_share_error, e.a_t_share_error] for e in estimates], axis=0) / len(
                estimates
            )
            bound = np.mean([result.seen.x_sep_lower for result in sketches]) / x_sep.mean()
            trials.append(
                [bound, abs(shares - truth)[0], *(abs(shares - truth) <= [share_interval(0, e)[1] for e in errors])]
            )
        rows.append([truth[0], *np.mean(trials, axis=0)])
        print_row([setting.name, *rows[-1]])
    for name, statistic in (
        ("median", np.median),
        ("mean", np.mean),
        ("lowest", np.min),
        ("highest", np.max),
    ):
        print_row([name, *statistic(rows, axis=0)])


if __name__ == "__main__":
    typer.run(main)
