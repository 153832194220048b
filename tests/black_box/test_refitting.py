import random

import numpy as np
import pytest
import torch
from sklearn.linear_model import BayesianRidge, LogisticRegression

import tfmcert
from tfmcert.black_box.refitting import Refitter
from tfmcert.black_box.search import black_box_fingerprint, certify_refitter
from tfmcert.progress import silent


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


class GloballyRandom:
    def fit(self, X, y):
        self.weights = np.array(draws())

    def predict(self, X):
        return self.weights * draws()


def test_global_generators_are_seeded_at_every_fit_and_given_back(task):
    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    X, y, X_query = task
    seed()
    expected = draws()
    seed()
    fit = Refitter(GloballyRandom, X, X_query)
    first = fit.afresh(y)
    assert draws() == expected
    assert np.array_equal(fit.afresh(y), first)


def test_the_fingerprint_and_held_out_predictions_cost_no_fit(task):
    X, y, X_query = task
    fit = Refitter(BayesianRidge(), X, X_query)
    found = certify_refitter(fit, y, 40, 3, silent)
    assert black_box_fingerprint(fit, y) == black_box_fingerprint(Refitter(BayesianRidge(), X, X_query), y)
    assert np.array_equal(fit.predict(X)[:, 0], BayesianRidge().fit(X, y).predict(X))
    assert fit.fits == found.fits


class NumbersOnly(LogisticRegression):
    def fit(self, X, y):
        return super().fit(X, y + 0)


def test_a_classifier_that_refuses_text_gets_numbers(task):
    X, y, X_query = task
    found = tfmcert.certify_estimator(NumbersOnly(), X, np.where(y > 0, "high", "low"), X_query)
    assert (found.verdict, set(found.witness.labels.ravel())) == ("joint", {0, 1})


@pytest.mark.parametrize("factory", [lambda: 1 / 0, lambda size: None, lambda: exit(1)])
def test_a_factory_that_fails_is_an_input_error(task, factory):
    with pytest.raises(tfmcert.InputError, match=r"<lambda>\(\) failed"):
        tfmcert.certify_estimator(factory, *task)


def test_the_last_fit_serves_again_only_if_it_was_the_plain_one_on_those_labels(task):
    X, y, X_query = task
    fit = Refitter(BayesianRidge(), X, X_query)
    expected = fit.fitted_on(y).predict(X_query)

    def tightly():
        with fit.tightened():
            fit.afresh(y)

    for other in (lambda: fit.afresh(y[::-1]), lambda: fit.afresh(y, lambda X, Q: (2 * X, Q)), tightly):
        before = fit.fits
        other()
        for _ in range(2):
            assert np.array_equal(fit.fitted_on(y).predict(X_query), expected)
        assert fit.fits == before + 2
