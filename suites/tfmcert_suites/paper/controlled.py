"""A controlled transformer as a subject: trained anew for each context, and watched as it learns."""

import copy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from tfmcert.derivatives.evaluation import LabelFunction, strict_arithmetic
from tfmcert.derivatives.products import predictions_at
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.measure.case import Case, Mapped, Provenance, Subject
from tfmcert.measure.declarations import DERIVATIVES, Figure, Option, SubjectKind, prefixed
from tfmcert.measure.record import Weights
from tfmcert.progress import between
from tfmcert_controls.gaussian_process import NOISES, draw_gp_tasks
from tfmcert_controls.priors import Tasks
from tfmcert_controls.wirings import WIRINGS
from tfmcert_suites.paper import descriptors
from tfmcert_suites.paper.training import QUERIES, train_controlled

PREFIX = "controlled-"
CHECKPOINTS = (0.0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)
"""Fractions of the steps."""
TEST_TASKS, DESCRIBED_TASKS, TEST_SEED = 512, 4, 2**40
TRAINING_EFFORT = 0.9
STEPS: Option[int] = Option("steps", Annotated[int, Field(ge=1, le=1_000_000)], 4000, "A controlled model's training.")


@dataclass
class Controlled(Subject):
    wiring: str

    def provenance(self) -> Provenance:
        return Provenance(Weights(kind="trained", description="trained from scratch in the run"))

    def label_map(self, case: Case) -> Mapped:
        """The table names the noise regime, and the context's number seeds the training."""
        setting, context, steps = case.setting, case.context, case.setting[STEPS]
        if setting.data not in NOISES or setting.target is not None:
            raise InputError(f"a controlled model is trained on one of {', '.join(NOISES)}, with no target given")
        noise, seed = NOISES[setting.data], int(np.random.SeedSequence([setting.seed, case.index]).generate_state(1)[0])
        tasks = draw_gp_tasks(TEST_TASKS, setting.rows, QUERIES, noise, torch.Generator().manual_seed(TEST_SEED))
        watched, curve = {round(fraction * steps) for fraction in CHECKPOINTS}, []
        with strict_arithmetic():
            for step, learning in train_controlled(self.wiring, noise, setting.rows, steps, seed):
                case.progress(TRAINING_EFFORT * step / steps)
                if step in watched:
                    network = copy.deepcopy(learning).requires_grad_(False)
                    mse = float((network(tasks.features, tasks.labels) - tasks.targets).square().mean())
                    points = _points(network, tasks, setting.rows + setting.queries)
                    curve.append({"step": step, "mse": mse, **asdict(descriptors.describe(points))})
        case.progress = between(case.progress, TRAINING_EFFORT, 1)

        y, mean, spread = torch.tensor(standardize(context.y), dtype=torch.float32), context.y.mean(), context.y.std()

        def standardized_map(rows: Array) -> LabelFunction:
            X = torch.tensor(np.vstack([context.X, rows]), dtype=torch.float32)
            return lambda labels: (_predict(network, X, mean + spread * labels) - mean) / spread

        def held_out() -> Array:
            return mean + spread * predictions_at(standardized_map(context.X_held_out), y)

        values = {
            **{f"ambient_{name}": curve[-1][name] for name in ("delta_perm", "off_diagonal_ratio")},
            **prefixed("ambient", descriptors.paths(points)),
            "mse": curve[-1]["mse"],
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "training": curve,
        }
        return Mapped(standardized_map(context.X_query), y, held_out, values)


def _predict(network: torch.nn.Module, X: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return network(X[None], labels[None])[0]


def _points(network: torch.nn.Module, tasks: Tasks, rows: int) -> list[descriptors.Point]:
    features = tasks.features[:DESCRIBED_TASKS, :rows]
    return [(partial(_predict, network, X), y) for X, y in zip(features, tasks.labels, strict=False)]


NAMES = tuple(PREFIX + wiring for wiring in WIRINGS)
CONTROLLED = SubjectKind(
    name="a controlled model",
    meaning="A small transformer that the run trains on a Gaussian-process table, with one seed for each context.",
    claims=lambda setting: setting.model in NAMES,
    load=lambda setting: Controlled(setting.model.removeprefix(PREFIX)),
    names=NAMES,
    methods=DERIVATIVES,
    options=(STEPS,),
    ignores=("weights", "device", "estimator"),
    figures=(
        Figure("mse", "test MSE over tasks"),
        Figure("parameters", "parameters", shown=False),
        Figure("ambient_delta_perm", "Δperm in raw labels"),
        Figure("ambient_off_diagonal_ratio", "off-diagonal part of the raw Hessian"),
        Figure("ambient_drop_scores", "its fall with the scores blocked"),
        Figure("ambient_drop_statistics", "its fall with LayerNorm's statistics blocked"),
        Figure("ambient_drop_both", "its fall with both blocked"),
        Figure("ambient_through_scores", "raw curvature through the scores"),
        Figure("ambient_drop_curvature", "fall of the raw curvature with the scores blocked"),
    ),
)
