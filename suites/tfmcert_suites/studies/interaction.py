"""Does the interaction pay, and which computation is it? Both questions, for the models that need no download.

`python -m tfmcert_suites.studies.interaction` has a command for each group of models.
"""

import copy
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ARDRegression

import tfmcert
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.products import Derivatives
from tfmcert.gain.trial import draw_trial, joint_gain, replaying, try_predictor
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.residual import Residuals
from tfmcert.grid.names import checkpoints
from tfmcert.measure.catalogue import averaged
from tfmcert.measure.pipeline import Request, measure
from tfmcert.measure.setting import Setting
from tfmcert.models.registry import PAPER_MODELS
from tfmcert_controls import gaussian_process as task
from tfmcert_controls.families import FAMILIES, OUTLIER_SCALE, QUERIES, ROWS, Family
from tfmcert_suites.paper.controlled import CHECKPOINTS
from tfmcert_suites.paper.training import train_controlled
from tfmcert_suites.studies.markdown import print_header, print_row

SHAPE = ("x_sep_share", "computation_rank", "computation_locality", "computation_link")
ESTIMATORS = {
    "20 extra trees": ExtraTreesRegressor(20, random_state=0),
    "ARD regression": ARDRegression(max_iter=20),
    "kernel ridge": KernelRidge(kernel="rbf", gamma=0.05, alpha=0.1),
}
app = typer.Typer(add_completion=False)


def _cell(gain: dict[str, Any]) -> str:
    text = "{:.2f} ({:.2f} to {:.2f})".format(gain["ratio"], *gain["ratio_interval"])
    return f"**{text}**" if gain["needed"] else text


def _print_network(name: str, model: str, weights: str, families: list[str]) -> None:
    """The shape is the mean over three contexts of 64 rows of synthetic_mi, with four queries each."""
    of = partial(Setting.of, model=model, weights=weights, data="synthetic_mi", label="synthetic_mi", rows=ROWS)
    gains = measure(of(method="none", measurements="gain", gain_families=families, contexts=1), Request(for_gate=False))
    shapes = measure(of(measurements="computation"), Request(for_gate=False))
    figures = averaged([record.result for record in shapes if record.result])
    cells = [_cell(gain) for record in gains if record.result for gain in record.result.readings["gains"]]
    print_row([name, *cells, *(figures.get(figure) for figure in SHAPE)])


@app.command()
def miniatures(weights: str = "miniature", family: list[str] | None = None) -> None:
    families = family or list(FAMILIES)
    print_header("model", *families, *SHAPE)
    for model in PAPER_MODELS:
        _print_network(model, model, weights, families)


@app.command()
def training(model: str, folder: Path, family: list[str] | None = None) -> None:
    """Along the checkpoints that `python -m tfmcert.training` kept."""
    families = family or list(FAMILIES)
    print_header("checkpoint", *families, *SHAPE)
    for step, weights in checkpoints(str(folder), model, Path()).items():
        _print_network(step, model, weights, families)


@app.command()
def estimators(family: list[str] | None = None) -> None:
    families = family or list(FAMILIES)
    print_header("estimator", *families)
    for name, estimator in ESTIMATORS.items():
        print_row([name, *(_cell(vars(joint_gain(estimator, one))) for one in families)])


@app.command()
def wirings(steps: int = 1000) -> None:
    """On their own task, since they take two features. The first is also followed through its training."""
    noise, X = task.NOISES["gp_paper_symmetric"], Stream(0).uniform(ROWS + QUERIES, task.FEATURES)
    covariance = np.exp(-cdist(X, X, "sqeuclidean") / (2 * task.LENGTH_SCALE**2)) + task.NOISE**2 * np.eye(len(X))
    # A family's outliers have one size, so the signal is magnified to keep the proportion.
    magnified = OUTLIER_SCALE / noise.outlier_scale
    family = Family(X, magnified**2 * covariance[None], task.CONTAMINATION)
    drawn, seed = draw_trial(family, 1), int(np.random.SeedSequence([0, 0]).generate_state(1)[0])
    # They were trained on raw labels, so standardized ones are brought to a typical raw size.
    size, y = float(np.median(drawn.scales)) / magnified, torch.tensor(drawn.labels[0])
    print_header("wiring", "own task", "best fixed weights", "Bayes", *SHAPE)
    for name, network in _trained(noise, steps, seed):
        g = partial(_predict, network, size)
        gain, few = try_predictor(replaying(partial(g, X), y), family), partial(g, X[: ROWS + 4])
        found, gradients = tfmcert.certify(few, y), Derivatives(few, y).gradients.numpy()
        shape = astuple(Residuals(found.hessians, gradients, y).shape()) if found.verdict == "joint" else [None] * 3
        print_row([name, _cell(vars(gain)), gain.fixed_ratio, gain.bayes_ratio, found.x_sep_share, *shape])


def _trained(noise: task.Noise, steps: int, seed: int) -> Iterator[tuple[str, torch.nn.Module]]:
    for wiring in ("token", "value-only", "score-blocked", "label-linear"):
        watched = {round(fraction * steps) for fraction in CHECKPOINTS} if wiring == "token" else {steps}
        for step, network in train_controlled(wiring, noise, ROWS, steps, seed):
            if step in watched:
                yield f"{wiring}, step {step}", copy.deepcopy(network).double().requires_grad_(False)


def _predict(network: torch.nn.Module, size: float, X: Array, labels: torch.Tensor) -> torch.Tensor:
    return network(torch.tensor(X)[None], size * labels[None])[0] / size


if __name__ == "__main__":
    app()
