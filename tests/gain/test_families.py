"""The families' closed forms, against simulation and enumeration."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from tfmcert.data.synthetic import Stream
from tfmcert.gain.trial import family_named
from tfmcert_controls.families import OUTLIER_SCALE, ROWS
from tfmcert_controls.optimal import bayes, best_fixed_weights


@pytest.mark.parametrize("name", ["hidden-feature", "outliers"])
def test_least_squares_finds_the_closed_form_of_the_fixed_weights(name):
    family = family_named(name)
    tasks, (weights, risk) = family.draw(20_000, Stream(0)), best_fixed_weights(family)
    fitted = np.linalg.lstsq(*(part * tasks.scales[:, None] for part in (tasks.labels, tasks.targets)), rcond=1e-8)[0]
    exact, in_sample = (tasks.losses(tasks.labels @ w) for w in (weights, fitted))
    assert exact.mean() == pytest.approx(risk, abs=4 * exact.std() / len(exact) ** 0.5)
    # Fitting 63 weights to 20,000 tasks flatters them by about 0.3%.
    assert 0.99 < in_sample.mean() / exact.mean() < 1


def test_with_a_known_kernel_the_bayes_predictor_has_fixed_weights():
    family = family_named("known-kernel")
    labels = family.draw(5, Stream(0)).labels
    np.testing.assert_allclose(bayes(family, labels, Stream(0)), labels @ best_fixed_weights(family)[0], atol=1e-9)


def test_the_bayes_weights_are_those_of_the_integral_over_offset_and_scale():
    family = family_named("unknown-noise")
    tasks = family.draw(3, Stream(0))
    offsets, scales = (grid.ravel() for grid in np.meshgrid(np.linspace(-4, 4, 101), np.geomspace(0.2, 3, 121)))
    for z, predicted in zip(tasks.labels, bayes(family, tasks.labels, Stream(0)), strict=True):
        raw, log_weights, means = offsets[:, None] + scales[:, None] * z, [], []
        for K in family.covariances:
            solved = raw @ np.linalg.inv(K[:ROWS, :ROWS])
            density = -(solved * raw).sum(1) / 2 - np.linalg.slogdet(K[:ROWS, :ROWS]).logabsdet / 2
            # The sphere's area gives n - 2 powers of the scale, the loss two, and the geometric grid one.
            log_weights.append(density + (ROWS + 1) * np.log(scales))
            means.append((solved @ K[:ROWS, ROWS:] - offsets[:, None]) / scales[:, None])
        np.testing.assert_allclose(predicted, softmax(np.concatenate(log_weights)) @ np.vstack(means), atol=1e-4)


def test_sampling_the_outliers_agrees_with_listing_them():
    """At a low rate, nearly all the weight is on the planted outlier, alone or with one other."""
    family = replace(family_named("outliers"), outlier_rate=0.002)
    z = family_named("known-kernel").draw(1, Stream(0)).labels + 4 * np.eye(1, ROWS, 5)
    z = (z - z.mean()) / z.std()
    bumps = [np.diag(OUTLIER_SCALE**2 * row) for row in np.eye(ROWS, len(family.features))]
    planted = family.covariances[0] + bumps[5]
    listed = replace(family, covariances=np.array([planted] * 499 + [planted + b for b in bumps]), outlier_rate=0.0)
    expected = bayes(listed, z, Stream(0))[0]
    np.testing.assert_allclose(bayes(family, z.repeat(20, 0), Stream(0)).mean(0), expected, atol=0.01)
    assert np.abs(z @ best_fixed_weights(family)[0] - expected).max() > 0.1
