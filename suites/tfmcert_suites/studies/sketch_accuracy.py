"""`python -m tfmcert_suites.studies.sketch_accuracy DIR`: the sketch against a run's saved exact Hessians."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import typer

import tfmcert
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.measure.pipeline import Bench, context_for
from tfmcert.store.folder import hessians_path, read_run
from tfmcert_suites.studies.markdown import print_header, print_row


def trial(hessians: Array, labels: Array, products: int, seeds: int) -> list[float]:
    """Certify the quadratic map with these Hessians, so that the sketch stops and pools as it does on a model."""
    H, y = torch.as_tensor(hessians, dtype=torch.float64), torch.as_tensor(standardize(labels))
    exact, rows = tfmcert.certificates(H, y), []
    x_sep_share, a_t_share = exact.x_sep_share.mean(), exact.a_t_share.mean()
    for seed in range(seeds):
        found = tfmcert.certify(lambda v: H @ v @ v / 2, y, "sketch", scaling="standard", products=products, seed=seed)
        intervals = (x_sep_share, found.x_sep_share_interval), (a_t_share, found.a_t_share_interval)
        covered = [low <= share <= high for share, (low, high) in intervals]
        spent, bound = (found.products or 0) / len(H), found.x_sep_lower / exact.x_sep.mean()
        rows.append([x_sep_share, spent, bound, abs(found.x_sep_share - x_sep_share), *covered])
    means: list[float] = np.mean(rows, axis=0).tolist()
    return means


def tabulate(settings: Iterable[tuple[str, Array, Array]], products: int, seeds: int) -> None:
    print_header(
        "setting",
        "X_sep share",
        "products per query",
        "bound / X_sep",
        "share error",
        "X_sep share covered",
        "A_T share covered",
    )
    rows = []
    for name, hessians, labels in settings:
        rows.append(trial(hessians, labels, products, seeds))
        print_row([name, *rows[-1]])
    for name, statistic in (("median", np.median), ("mean", np.mean), ("lowest", np.min), ("highest", np.max)):
        print_row([name, *statistic(rows, axis=0)])


def main(folder: Path, products: int = 32, seeds: int = 10) -> None:
    """`folder` is a run with `save_hessians = true`. Each setting's first context is sketched `seeds` times."""
    settings = (part.setting for part in read_run(folder))
    saved = ((s.name, np.load(hessians_path(folder, s, 0)), context_for(Bench().table(s), s, 0).y) for s in settings)
    tabulate(saved, products, seeds)


if __name__ == "__main__":
    typer.run(main)
