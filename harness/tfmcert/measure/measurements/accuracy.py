"""Held-out error, beside that of a tuned ridge or logistic regression on the same context."""

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import TASKS, Figure, Measurement, Values

LEAST_PROBABILITY = 1e-6
"""Smaller ones count as this, so that one row, or a class that the context lacks, cannot decide the log loss."""
PENALTIES, FOLDS = np.logspace(-3, 2, 6), 3


def nmse(predictions: Array, truth: Array) -> float:
    """Mean squared error over the variance of the truth. Predicting its mean scores one."""
    return float(np.mean(((predictions - truth) / truth.std()) ** 2)) if np.ptp(truth) else np.nan


def _score(case: Case) -> Values:
    if case.held_out is None:
        return {}
    return (_classification if case.subject.task == "classification" else _regression)(case, case.held_out)


def _regression(case: Case, predictions: Array) -> Values:
    (X, X_held_out), truth = case.features, case.context.y_held_out
    ridge = make_pipeline(SimpleImputer(), StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))).fit(X, case.context.y)
    return {
        "nmse": nmse(predictions, truth),
        "ridge_nmse": nmse(ridge.predict(X_held_out), truth),
        "held_out_rows": len(truth),
    }


def _classification(case: Case, probabilities: Array) -> Values:
    (X, X_held_out), y, truth = case.features, case.context.y, case.context.y_held_out
    scaled = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()).fit(X)
    X, X_held_out = scaled.transform(X), scaled.transform(X_held_out)
    linear = _logistic(X, y, X_held_out, min(PENALTIES, key=lambda penalty: _validation_loss(X, y, penalty)))
    return {
        "accuracy": np.mean(np.unique(y)[probabilities.argmax(1)] == truth),
        "log_loss": _log_loss(probabilities, y, truth),
        "logistic_accuracy": np.mean(np.unique(y)[linear.argmax(1)] == truth),
        "logistic_log_loss": _log_loss(linear, y, truth),
        "held_out_rows": len(truth),
    }


def _log_loss(probabilities: Array, y: Array, truth: Array) -> float:
    """`probabilities` has a column for each class in `y`, and `truth` may hold others."""
    of_truth = (probabilities * (truth[:, None] == np.unique(y))).sum(1)
    return float(-np.log(np.maximum(of_truth, LEAST_PROBABILITY)).mean())


def _logistic(X: Array, y: Array, X_new: Array, penalty: float) -> Array:
    if np.ptp(y) == 0:
        return np.ones((len(X_new), 1))
    return LogisticRegression(C=1 / penalty, max_iter=500).fit(X, y.astype(int)).predict_proba(X_new)


def _validation_loss(X: Array, y: Array, penalty: float) -> float:
    """scikit-learn's own search refuses a class with a single row, which a small context often has."""
    folds = KFold(FOLDS).split(X)  # The context's rows are already in random order.
    return sum(_log_loss(_logistic(X[fit], y[fit], X[held], penalty), y[fit], y[held]) for fit, held in folds)


ACCURACY = Measurement(
    name="accuracy",
    meaning="The error on the held-out rows, beside that of a tuned linear model on the same context.",
    tasks=TASKS,
    automatic=("exact", "sketch", "black-box"),
    figures=(
        Figure("nmse", "held-out NMSE"),
        Figure("ridge_nmse", "held-out NMSE of ridge"),
        Figure("nmse_over_ridge", "NMSE over ridge's", shown=False, quotient=("nmse", "ridge_nmse")),
        Figure("accuracy", "held-out accuracy"),
        Figure("logistic_accuracy", "held-out accuracy of logistic regression"),
        Figure("log_loss", "held-out log loss", "nats"),
        Figure("logistic_log_loss", "held-out log loss of logistic regression", "nats"),
        Figure(
            "log_loss_over_logistic",
            "log loss over logistic regression's",
            shown=False,
            quotient=("log_loss", "logistic_log_loss"),
        ),
        Figure("held_out_rows", "held-out rows", shown=False),
    ),
    run=_score,
)
