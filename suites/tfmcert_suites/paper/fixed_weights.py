"""The affine surrogates as measurements: how well one fits a model, and what putting it in the model's place costs."""

from typing import Annotated

import torch
from pydantic import Field

from tfmcert.data import synthetic
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.products import predictions_at
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Option, Values, prefixed
from tfmcert.models.model import LabelMap
from tfmcert_suites.paper import surrogates, taylor
from tfmcert_suites.paper.smoothers import TEST_ROWS

DRAWS: Option[int] = Option(
    "draws", Annotated[int, Field(ge=12, le=100_000)], 300, "Label vectors to fit to, those held out included."
)


def _in_raw_units(g: LabelMap) -> surrogates.Predict:
    """What the package does with any labels: standardize them, call the network, and scale back."""
    labels = g.labels
    spread = float(labels.double().std(correction=0))  # It is under one where a package divides by n - 1.

    def predict(raw: Array) -> Array:
        standardized = torch.as_tensor(standardize(raw) * spread).to(labels)
        return raw.mean() + raw.std() / spread * predictions_at(g, standardized)

    return predict


def _label_source(case: Case) -> surrogates.LabelSource:
    (X, X_held_out), context, setting = case.features, case.context, case.setting
    if (known := synthetic.MULTI_INDEX.get(setting.data)) and setting.target is None:
        return surrogates.LabelSource(known.signal(X), synthetic.NOISE)
    return surrogates.fitted_task(X, context.y, X_held_out, context.y_held_out)


def _remainder(case: Case) -> Values:
    g, y = case.adapted, case.context.y
    redrawn = surrogates.label_draws(y, _label_source(case), taylor.DIRECTIONS, Stream(case.setting.seed))["task"]
    return prefixed("taylor", taylor.taylor_remainder(_in_raw_units(g), taylor.raw_gradients(g, case.y), y, redrawn))


def _fidelity(case: Case) -> Values:
    (X, X_held_out), context, setting, task = case.features, case.context, case.setting, _label_source(case)
    predict, X_query = _in_raw_units(case.adapted), X_held_out[: setting.queries]
    found = surrogates.fidelity(predict, X, context.y, X_query, task, setting[DRAWS], setting.seed, case.progress)
    return prefixed("r2", found)


def _replacement(case: Case) -> Values:
    context, setting = case.context, case.setting
    predict = _in_raw_units(case.adapted.model.label_map(context.X, context.y, context.X_held_out[:TEST_ROWS]))
    truth = context.y_held_out[:TEST_ROWS]
    found = surrogates.replacement(predict, context.y, truth, setting[DRAWS], setting.seed, case.progress)
    return prefixed("replacement", found)


SURROGATES = Measurement(
    name="surrogates",
    meaning="The held-out R² of an affine surrogate, under four ways of redrawing the labels.",
    methods=DERIVATIVES,
    options=(DRAWS,),
    figures=(
        Figure("r2_permutation", "surrogate R² on permuted labels"),
        Figure("r2_task", "surrogate R² on labels redrawn from the task"),
        Figure("r2_rademacher", "surrogate R² on a Rademacher bootstrap"),
        Figure("r2_mammen", "surrogate R² on a Mammen bootstrap"),
        Figure("r2_nadaraya_watson", "surrogate R² of a fixed-weight control"),
    ),
    run=_fidelity,
)
TAYLOR_REMAINDER = Measurement(
    name="taylor-remainder",
    meaning="What the first-order expansion at the observed labels misses, on the way to labels redrawn from the task.",
    methods=DERIVATIVES,
    figures=(
        Figure("taylor_remainder", "Taylor remainder over the change in the prediction"),
        Figure("taylor_order", "its order at short steps", shown=False),
    ),
    run=_remainder,
)
REPLACEMENT = Measurement(
    name="replacement",
    meaning="Held-out NMSE with an affine surrogate in the model's place.",
    methods=DERIVATIVES,
    options=(DRAWS,),
    figures=(
        Figure("replacement_r2", "R² of the replacing surrogate"),
        Figure("replacement_nmse", "NMSE of the replacing surrogate"),
        Figure("replacement_model_nmse", "NMSE of the model on the same rows"),
    ),
    run=_replacement,
)
