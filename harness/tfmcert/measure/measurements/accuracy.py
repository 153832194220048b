"""Held-out error, beside that of a tuned ridge regression on the same context."""

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import Figure, Measurement, Values


def nmse(predictions: Array, truth: Array) -> float:
    """Mean squared error over the variance of the truth. Predicting its mean scores one."""
    return float(np.mean(((predictions - truth) / truth.std()) ** 2)) if np.ptp(truth) else np.nan


def _score(case: Case) -> Values:
    if case.held_out is None:
        return {}
    (X, X_held_out), truth = case.features, case.context.y_held_out
    ridge = make_pipeline(SimpleImputer(), StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))).fit(X, case.context.y)
    return {
        "nmse": nmse(case.held_out, truth),
        "ridge_nmse": nmse(ridge.predict(X_held_out), truth),
        "held_out_rows": len(truth),
    }


ACCURACY = Measurement(
    name="accuracy",
    meaning="The error on up to 512 held-out rows, beside that of a tuned linear model on the same context.",
    automatic=("exact", "sketch", "black-box"),
    figures=(
        Figure("nmse", "held-out NMSE"),
        Figure("ridge_nmse", "held-out NMSE of ridge"),
        Figure("nmse_over_ridge", "NMSE over ridge's", shown=False, quotient=("nmse", "ridge_nmse")),
        Figure("held_out_rows", "held-out rows", shown=False),
    ),
    run=_score,
)
