"""Which computation the interaction resembles: the shape of the joint residual, beside that of known computations."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import product

import numpy as np
import torch

from tfmcert.data.features import standardize_features
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.geometry.residual import Residuals, Shape
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import Figure, Measurement, Plot, Sheet, Values, prefixed
from tfmcert.measure.record import Result
from tfmcert_controls.computations import COMPUTATIONS

CONTROLS_OF_A_KIND, CONTROL_QUERIES, BUSIEST_ROWS = 3, 4, 5
STATISTICS = [field.name for field in fields(Shape)]
CAVEAT = "A description, not a certificate: the controls ran on the same contexts, and others could look alike."


def control_residuals(kind: str, X: Array, y: Array, X_query: Array, seed: int) -> Residuals:
    """The joint residual of a known computation, which `seed` draws, on a model's own encoded context."""
    features, queries = map(torch.from_numpy, standardize_features(X, X_query))
    labels = torch.from_numpy(standardize(y))
    return plain_residuals(COMPUTATIONS[kind](features, queries, labels, np.random.default_rng(seed)), labels)


def plain_residuals(g: LabelFunction, labels: torch.Tensor) -> Residuals:
    """Take the residuals of a small map in float64, which needs none of the engines."""
    slopes = torch.func.jacrev(g)
    return Residuals(torch.func.jacrev(slopes, chunk_size=256)(labels).numpy(), slopes(labels).numpy(), labels)


def _describe(case: Case) -> Values:
    """Only queries whose X_sep clears its floor count, since the residual of any other is rounding."""
    found = case.certification
    if found.verdict != "joint":
        return {}
    joint = np.array([query.x_sep_lower > query.floor for query in found.queries])
    gradients = finite(Derivatives(case.g, case.y).gradients, "gradient")
    residuals = Residuals(found.hessians[joint], gradients[joint], case.y)
    X, X_query = case.features[0], case.features[1][: min(case.setting.queries, CONTROL_QUERIES)]
    seeds = range(CONTROLS_OF_A_KIND * case.index, CONTROLS_OF_A_KIND * (case.index + 1))
    return {
        **prefixed("computation", residuals.shape()),
        "computation_rows": [asdict(row) for row in residuals.busiest_rows(BUSIEST_ROWS)],
        "computation_controls": [
            {"kind": kind, **asdict(control_residuals(kind, X, case.context.y, X_query, seed).shape())}
            for kind, seed in product(COMPUTATIONS, seeds)
        ],
    }


def _panels(results: list[Result]) -> Iterator[Sheet | Plot]:
    described = {index: result for index, result in enumerate(results) if "computation_rows" in result.details}
    if not described:
        return
    controls = [control for result in described.values() for control in result.details["computation_controls"]]
    shapes = {
        "this model": [{name: r.figures[f"computation_{name}"] for name in STATISTICS} for r in described.values()],
        **{kind: [control for control in controls if control["kind"] == kind] for kind in COMPUTATIONS},
    }
    points = {kind: np.array([[one[name] for name in STATISTICS] for one in all_]) for kind, all_ in shapes.items()}
    rows = [[kind, *(f"{median:.2f}" for median in np.median(values, axis=0))] for kind, values in points.items()]
    yield Sheet(
        "The joint residual beside those of known computations", ["median of", *STATISTICS], rows, caption=CAVEAT
    )
    yield _scatter(points)
    yield Sheet(
        "The context rows that interact most",
        ["context", "row", "standardized label", "part of the residual", "most with row"],
        [
            [str(index), str(row["row"]), f"{row['label']:.2f}", f"{row['share']:.2f}", str(row["partner"])]
            for index, result in described.items()
            for row in result.details["computation_rows"]
        ],
        names=0,
        caption="Rows are counted from zero, in the order of the context.",
    )


def _scatter(points: dict[str, np.ndarray]) -> Plot:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(9, 3.6), layout="constrained")
    left, right = canvas.subplots(1, 2, sharey=True)
    for (kind, values), marker in zip(points.items(), "*os^D", strict=True):
        rank, locality, link = values.T
        style = dict(s=220, color="black", zorder=3) if marker == "*" else dict(s=28, alpha=0.7)
        left.scatter(locality, rank, marker=marker, label=kind, **style)
        right.scatter(link, rank, marker=marker, **style)
    left.set(xlabel="locality", ylabel="rank", yscale="log", xlim=(-0.05, 1.05))
    left.yaxis.set_major_formatter("{x:g}")
    right.set(xlabel="link", xlim=(-0.05, 1.05))
    canvas.legend(loc="outside right center", frameon=False)
    return Plot("The model among the controls", canvas, "Each point is one map on one context.")


COMPUTATION = Measurement(
    name="computation",
    meaning="The shape of the joint residual, beside that of four known computations. It is a description only.",
    methods=("exact",),
    figures=(
        Figure("computation_rank", "eigenvalues that hold 90% of the residual"),
        Figure("computation_locality", "its part among the query's nearest quarter of rows"),
        Figure("computation_link", "its part that an output link explains"),
    ),
    run=_describe,
    panels=_panels,
)
