"""Held-out error, beside that of a tuned ridge regression on the same context."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.geometry.manifold import Array
from tfmcert.models.model import Model


@dataclass(frozen=True)
class Accuracy:
    nmse: float
    """Mean squared error over the variance of the held-out labels. Predicting their mean scores one."""
    ridge_nmse: float
    held_out_rows: int


def accuracy(model: Model, context: Context) -> Accuracy:
    g = model.label_map(context.X, context.y, context.X_held_out)
    with strict_arithmetic(), torch.no_grad():
        return score(g.to_raw(g(g.labels)), context)


def score(predictions: Array, context: Context) -> Accuracy:
    """`predictions` are for the context's held-out rows, in raw units."""
    X, X_held_out = encode_features(context.X, context.X_held_out)
    ridge = make_pipeline(SimpleImputer(), StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))).fit(X, context.y)
    truth = context.y_held_out
    return Accuracy(nmse(predictions, truth), nmse(ridge.predict(X_held_out), truth), len(truth))


def nmse(predictions: Array, truth: Array) -> float:
    return float(np.mean(((predictions - truth) / truth.std()) ** 2)) if np.ptp(truth) else np.nan
