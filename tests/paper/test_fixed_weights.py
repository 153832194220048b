"""Smoothers, surrogates and the local model, against scikit-learn and against maps of known class."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

from tfmcert.data.features import standardize_features
from tfmcert.data.sources import load_table
from tfmcert.data.synthetic import MULTI_INDEX, NOISE, Stream
from tfmcert_controls import affine, coupled, standardized
from tfmcert_suites.paper import smoothers, surrogates, taylor
from tfmcert_suites.paper.local_model import PENALTY, LocalModel, fit_local_model


def test_smoothers_match_scikit_learn(task):
    X, y, X_query = task

    def about_the_mean(model):
        return model.fit(X, y - y.mean()).predict(X_query) + y.mean()

    kernel = smoothers.nadaraya_watson(X, X_query, 1.5)
    local = [Ridge(0.3 / len(X)).fit(X, y, w).predict(x[None])[0] for w, x in zip(kernel, X_query, strict=True)]
    for weights, expected in (
        (smoothers.gaussian_ridge(X, X_query, 2.0, 0.3), about_the_mean(KernelRidge(0.3, kernel="rbf", gamma=1 / 8))),
        (smoothers.dot_product_ridge(X, X_query, 0.3), about_the_mean(KernelRidge(0.9))),
        (smoothers.nearest_neighbours(X, X_query, 5), KNeighborsRegressor(5).fit(X, y).predict(X_query)),
        (smoothers.local_linear(X, X_query, 1.5, 0.3), local),
    ):
        np.testing.assert_allclose(weights @ y, expected)


def test_tuning_finds_the_smoother_that_suits_the_task():
    X = np.random.default_rng(0).normal(size=(200, 2))
    line, wave = (smoothers.compare(X[:100], y[:100], X[100:], y[100:]) for y in (X @ [1, 2], np.cos(2 * X[:, 0])))
    assert line.best <= line.dot_product_ridge < 1e-6 < line.nearest_neighbours
    assert line.best_of_three == min(line.gaussian_ridge, line.nearest_neighbours, line.local_linear)
    assert wave.best <= wave.gaussian_ridge < 0.1 < 0.9 < wave.dot_product_ridge


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_nadaraya_watson_is_recovered_under_every_distribution(task, unit):
    X, y, X_query = task
    weights, y = smoothers.nadaraya_watson(X, X_query, 1.0), unit * y
    found = surrogates.fidelity(weights.__matmul__, X, y, X_query, surrogates.LabelSource(0.7 * y), 600, 0)
    assert list(vars(found).values()) == pytest.approx([1] * 5, abs=1e-4)


def test_a_product_of_labels_has_no_surrogate(task):
    X, y, X_query = task
    y = y - y.mean()
    found = surrogates.fidelity(lambda v: v[:3] * v[3:6], X, y, X_query, surrogates.LabelSource(0 * y, 1.0), 300, 0)
    assert max(found.permutation, found.task, found.rademacher, found.mammen) < 0.1


def test_label_draws_have_their_moments():
    y, signal = np.array([3.0, 1.0, 0.0, 6.0]), np.array([1.0, 2.0, 1.0, 2.0])
    draws = surrogates.label_draws(y, surrogates.LabelSource(signal), 40_000, Stream(0))
    assert (np.sort(draws["permutation"]) == np.sort(y)).all()
    assert set((draws["task"] - signal).ravel()) == set(y - signal)
    for name, skew in (("rademacher", 0), ("mammen", 1)):
        multipliers = (draws[name] - signal) / (y - signal)
        assert [np.mean(multipliers**power) for power in (1, 2, 3)] == pytest.approx([0, 1, skew], abs=0.02)


@pytest.mark.parametrize("name", MULTI_INDEX)
def test_the_known_signal_leaves_only_the_noise(name):
    table = load_table(name)
    assert np.std(table.labels - MULTI_INDEX[name].signal(table.features.to_numpy())) == pytest.approx(NOISE, rel=0.03)


def test_replacing_fixed_weights_costs_nothing(task):
    X, y, X_query = task
    weights = smoothers.nadaraya_watson(X, X_query, 1.0)
    found = surrogates.replacement(weights.__matmul__, y, np.array([0.0, 1.0, -1.0]), 150, 0)
    assert (found.r2, found.nmse) == pytest.approx((1, found.model_nmse), rel=1e-3)


def test_without_gain_the_local_model_is_local_linear_regression(task):
    X, y, X_query = task
    predictions = LocalModel(torch.tensor(X), torch.tensor(X_query), 1.5, 0.0, rounds=3)(torch.tensor(y))
    np.testing.assert_allclose(predictions, smoothers.local_linear(X, X_query, 1.5, PENALTY * len(X)) @ y)


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_member_of_the_local_class_is_recovered(task, rounds):
    X, y, X_query = task
    features, queries = standardize_features(X, X_query)
    member = LocalModel(
        torch.tensor(features), torch.tensor(queries), smoothers.typical_distance(features), -0.5, rounds
    )
    found = fit_local_model(member, standardized(torch.tensor(y)), X, X_query, 24)
    assert (found.rounds, found.iterated_r2) == pytest.approx((rounds, 1))
    assert (found.r2 > 1 - 1e-9) == (rounds == 1)
    assert (found.sensitivity_r2 > 1 - 1e-9) == (rounds == 1)
    assert found.class_r2 > 0.9


@pytest.mark.parametrize("ddof", [0, 1])
def test_the_taylor_remainder_is_of_second_order_and_zero_for_fixed_weights(task, ddof):
    y = 3 + 2 * task[1]
    z, redrawn = standardized(torch.tensor(y), ddof), y + 0.2 * Stream(0).normal(4, len(y))

    def remainder(control):
        def predict(raw):
            return raw.mean() + raw.std(ddof=ddof) * control(standardized(torch.tensor(raw), ddof))[None].numpy()

        return taylor.taylor_remainder(predict, taylor.raw_gradients(control, z), y, redrawn)

    assert remainder(affine(z).extended(1.0)).remainder < 1e-9
    assert remainder(coupled(z).extended(1.0)).order == pytest.approx(2, abs=0.05)
