"""The best fixed weights and the Bayes predictor of a family, given standardized labels.

Standardized labels z say nothing of a task's offset, so for a Gaussian of covariance K the best prediction is
ordinary kriging: with the bordered inverse B = [[K_cc, 1], [1', 0]]^-1, it is [K_qc, 1] B [z; 0].

Nor do they give its scale s, by whose square its loss is weighted. Integrating s^2 times the density over s leaves

    weight(K | z)  ~  prior(K)  |det B|^(1/2)  (z' B z)^(-(n + 1) / 2),

and the predictor of least risk is the mean of the components' predictions under those weights.
"""

import numpy as np
from scipy.special import expit, logit, softmax

from tfmcert_controls.families import OUTLIER_SCALE, QUERIES, ROWS, Array, Family, Randomness

BURN_IN, SWEEPS = 10, 50


def best_fixed_weights(family: Family) -> tuple[Array, float]:
    """The weights, of shape (rows, queries), and their exact risk. Only the family's covariance enters either."""
    covariance = family.covariance
    weights = _bordered_inverse(covariance)[:ROWS] @ _bordered_across(covariance)
    errors = np.vstack([weights, -np.eye(QUERIES)])
    return weights, float(np.trace(errors.T @ covariance @ errors) / QUERIES)


def bayes(family: Family, labels: Array, randomness: Randomness) -> Array:
    """Standardized labels (tasks, rows) to predictions (tasks, queries). It is exact unless there are outliers."""
    if family.outlier_rate:
        return _sample_outliers(family, labels, randomness)
    log_weights, predictions = [], []
    for covariance in family.covariances:
        inverse = _bordered_inverse(covariance)
        solved = labels @ inverse[:ROWS]
        misfit = (solved[:, :ROWS] * labels).sum(1)
        log_weights.append(np.linalg.slogdet(inverse).logabsdet / 2 - (ROWS + 1) / 2 * np.log(misfit))
        predictions.append(solved @ _bordered_across(covariance))
    return np.einsum("ct,ctq->tq", softmax(log_weights, axis=0), np.array(predictions))


def _sample_outliers(family: Family, labels: Array, randomness: Randomness) -> Array:
    """Gibbs sampling of which labels are outliers, with the function integrated out.

    Switching label i adds d = +-OUTLIER_SCALE^2 to K_ii. With r = 1 + d B_ii, that divides det B by r, and takes
    d B_i B_i' / r from B.
    """
    (covariance,) = family.covariances
    inverses = np.tile(_bordered_inverse(covariance), (len(labels), 1, 1))
    solved = labels @ inverses[0, :ROWS]
    signs, total = np.ones_like(labels), np.zeros_like(solved)
    for sweep in range(BURN_IN + SWEEPS):
        for row, chance in enumerate(randomness.uniform(ROWS, len(labels))):
            change = signs[:, row] * OUTLIER_SCALE**2
            growth = 1 + change * inverses[:, row, row]
            relief = change * solved[:, row] ** 2 / growth / np.einsum("tr,tr->t", solved[:, :ROWS], labels)
            odds = signs[:, row] * logit(family.outlier_rate) - np.log(growth) / 2 - (ROWS + 1) / 2 * np.log1p(-relief)
            switched = np.flatnonzero(chance < expit(odds))
            columns = inverses[switched, row]
            scaled = columns * (change / growth)[switched, None]
            solved[switched] -= scaled * solved[switched, row, None]
            inverses[switched] -= scaled[:, :, None] * columns[:, None]
            signs[switched, row] *= -1
        total += solved * (sweep >= BURN_IN)
    return total / SWEEPS @ _bordered_across(covariance)


def _bordered_inverse(covariance: Array) -> Array:
    bordered = np.pad(covariance[:ROWS, :ROWS], (0, 1), constant_values=1.0)
    bordered[-1, -1] = 0.0
    return np.linalg.inv(bordered).astype(np.float64)


def _bordered_across(covariance: Array) -> Array:
    return np.vstack([covariance[:ROWS, ROWS:], np.ones(QUERIES)])
