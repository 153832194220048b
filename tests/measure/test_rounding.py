"""The reach of rounding covers what other kernels really do, and stays far under a real change."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from tfmcert.measure.case import GivenRows
from tfmcert.measure.pipeline import Bench, measure
from tfmcert.measure.rounding import _features_changed
from tfmcert.measure.setting import Setting
from tfmcert.measure.subjects import Bare, GivenMap
from tfmcert.provenance import machine

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

HUBER = {
    "model": "sklearn.linear_model:HuberRegressor",
    "data": "diabetes",
    "label": "diabetes",
    "method": "black-box",
    "rows": 48,
    "contexts": 1,
    "budget": 24,
}
ELSEWHERE = """
import json, sys
from tfmcert.measure.pipeline import measure
from tfmcert.measure.setting import Setting
print(measure(Setting(**json.loads(sys.argv[1])))[0].model_dump_json())
"""


def reach_of(subject, rows, method="black-box"):
    setting = Setting(**HUBER if method == "black-box" else {"model": "a:b", "data": "", "label": ""})
    (record,) = measure(setting, bench=Bench(subject), contexts={0: rows})
    return record.result.readings["rounding"]


@pytest.mark.skipif(platform.machine() != "x86_64" or "openblas" not in machine.kernels(), reason="needs OpenBLAS")
def test_the_reach_covers_the_drift_under_other_kernels():
    (here,) = measure(Setting(**HUBER))
    command, variables = [sys.executable, "-c", ELSEWHERE, json.dumps(HUBER)], {"OPENBLAS_CORETYPE": "Nehalem"}
    there = json.loads(subprocess.check_output(command, env=os.environ | variables))
    assert there["inputs"]["processor"] == here.inputs.processor
    assert there["inputs"]["kernels"] != here.inputs.kernels
    reach, old, new = here.result.readings["rounding"], here.result.fingerprint, there["result"]["fingerprint"]
    assert 1e-3 < np.abs(np.subtract(new["predictions"], old.predictions)).max() < reach["drift.predictions"] < 0.5
    for name in ("sensitivities", "curvature"):
        change = np.linalg.norm(np.subtract(new[name], getattr(old, name))) / np.linalg.norm(getattr(old, name))
        assert change < reach[f"drift.{name}"]
    assert abs(there["result"]["figures"]["nmse"] / here.result.figures["nmse"] - 1) < reach["drift.nmse"]


class CountingRidge(Ridge):
    fits = 0

    def fit(self, X, y):
        CountingRidge.fits += 1
        return super().fit(X, y)


def test_a_stable_estimator_costs_one_fit(task):
    CountingRidge.fits = 0
    (record,) = measure(
        Setting(**HUBER), bench=Bench(Bare(CountingRidge, {})), contexts={0: GivenRows.of_estimator(*task)}
    )
    assert CountingRidge.fits == record.result.figures["fits"] + 1
    assert record.result.readings["rounding"]["drift.predictions"] < 1e-12


def test_ties_in_trees_and_a_converged_classifier_excuse_nothing(task):
    X, y, X_query = task
    trees = Bare(GradientBoostingRegressor(n_estimators=5), {})
    assert reach_of(trees, GivenRows.of_estimator(X, y, X_query))["drift.predictions"] < 1e-12
    classes = GivenRows.of_estimator(X, np.where(y > 0, "high", "low"), X_query)
    assert reach_of(Bare(LogisticRegression, {}), classes)["drift.predictions"] < 1e-9


def test_a_label_map_that_loses_digits_has_a_longer_reach(y):
    def curved(labels):
        return (labels[:8].sum() / 3).sin()

    def cancelling(labels):
        return curved(labels) + 1e3 * (labels.sin() ** 2 + labels.cos() ** 2 - 1).sum()

    y = y.float()
    plain, lossy = (reach_of(GivenMap(g, y), GivenRows(y), "exact")["drift.predictions"] for g in (curved, cancelling))
    assert plain < 1e-5
    assert 100 * torch.finfo().eps < lossy < 0.01


def test_changed_features_keep_their_form_their_ties_and_their_codes():
    X = pd.DataFrame({"size": [0.1, 0.1, np.nan, 2.7], "code": [1.0, 2.0, 3.0, 1.0], "count": [1, 2, 3, 4]})
    X = X.assign(kind=pd.Categorical(list("abab")), narrow=np.float32([0.3, 0.6, 0.9, np.inf]))
    changed, query = _features_changed(X, X.iloc[:1], step=2.0**-52, draw=0)
    pd.testing.assert_frame_equal(changed, X, rtol=1e-6)
    assert changed["size"][0] == changed["size"][1] == query["size"][0] != 0.1
    assert changed["narrow"][0] != X["narrow"][0]
    assert changed["code"].equals(X["code"])
    for counts in (np.arange(6).reshape(3, 2), sparse.csr_array(np.arange(6.0).reshape(3, 2))):
        changed, _ = _features_changed(counts, counts, step=2.0**-52, draw=0)
        assert 0 < abs(changed - counts).max() < 1e-14
        assert abs(changed.astype(int) - counts).max() == 0
