"""Train a controlled transformer, follow its label response as it learns, and certify it on one context."""

import copy
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from tfmcert.data.contexts import Context
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.derivatives.products import LabelFunction, predictions_at
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.measurements import descriptors
from tfmcert.measurements.accuracy import score
from tfmcert.progress import between
from tfmcert.runs.analyses import Case, prefixed
from tfmcert.runs.records import Result
from tfmcert.runs.results import Request, measure_map, with_figures
from tfmcert.runs.settings import Setting
from tfmcert.training.controlled import QUERIES, train_controlled
from tfmcert_controls.gaussian_process import NOISES, draw_gp_tasks
from tfmcert_controls.priors import Tasks

CHECKPOINTS = (0.0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)
"""Fractions of the steps."""
TEST_TASKS, DESCRIBED_TASKS, TEST_SEED = 512, 4, 2**40
TRAINING_EFFORT = 0.9


def measure_controlled(
    wiring: str, setting: Setting, index: int, context: Context, request: Request
) -> tuple[Result, Array | None]:
    """The table names the noise regime, and the context's number seeds the training."""
    if setting.data not in NOISES or setting.target is not None:
        raise InputError(f"a controlled model is trained on one of {', '.join(NOISES)}, with no target given")
    noise, seed = NOISES[setting.data], int(np.random.SeedSequence([setting.seed, index]).generate_state(1)[0])
    tasks = draw_gp_tasks(TEST_TASKS, setting.rows, QUERIES, noise, torch.Generator().manual_seed(TEST_SEED))
    watched, curve = {round(fraction * setting.steps) for fraction in CHECKPOINTS}, []
    with strict_arithmetic():
        for step, learning in train_controlled(wiring, noise, setting.rows, setting.steps, seed):
            request.progress(TRAINING_EFFORT * step / setting.steps)
            if step in watched:
                network = copy.deepcopy(learning).requires_grad_(False)
                mse = float((network(tasks.features, tasks.labels) - tasks.targets).square().mean())
                cases = _cases(network, tasks, setting)
                curve.append({"step": step, "mse": mse, **asdict(descriptors.describe(cases))})

    y, mean, spread = torch.tensor(standardize(context.y), dtype=torch.float32), context.y.mean(), context.y.std()

    def standardized_map(rows: Array) -> LabelFunction:
        X = torch.tensor(np.vstack([context.X, rows]), dtype=torch.float32)
        return lambda labels: (_predict(network, X, mean + spread * labels) - mean) / spread

    finishing = replace(request, progress=between(request.progress, TRAINING_EFFORT, 1))
    result, hessians = measure_map(Case(standardized_map(context.X_query), y, setting), finishing)
    return with_figures(
        result,
        {
            **asdict(score(mean + spread * predictions_at(standardized_map(context.X_held_out), y), context)),
            **{f"ambient_{name}": curve[-1][name] for name in ("delta_perm", "off_diagonal_ratio")},
            **prefixed("ambient", descriptors.paths(cases)),
            "mse": curve[-1]["mse"],
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "training": curve,
        },
    ), hessians


def _predict(network: torch.nn.Module, X: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return network(X[None], labels[None])[0]


def _cases(network: torch.nn.Module, tasks: Tasks, setting: Setting) -> list[descriptors.Case]:
    features = tasks.features[:DESCRIBED_TASKS, : setting.rows + setting.queries]
    return [(partial(_predict, network, X), y) for X, y in zip(features, tasks.labels, strict=False)]
