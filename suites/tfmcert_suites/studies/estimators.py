"""`python -m tfmcert_suites.studies.estimators`: black-box verdicts on scikit-learn, beside what theory says."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import (
    compose,
    datasets,
    dummy,
    ensemble,
    gaussian_process,
    linear_model,
    naive_bayes,
    neighbors,
    svm,
    tree,
)
from sklearn.base import is_classifier
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import scale

import tfmcert
from tfmcert.black_box.search import EstimatorCertification
from tfmcert_suites.studies.markdown import print_header, print_row

FIXED, SEPARABLE, JOINT = "fixed weights", "one label at a time", "joint"
CONSISTENT = {
    FIXED: ("none-found",),
    SEPARABLE: ("none-found", "nonlinear"),
    JOINT: ("none-found", "nonlinear", "joint"),
}
"""The tests are one-sided: a verdict may fall short of the truth, and may never exceed it."""
QUERIES = 8


class WinsorizedRidge(linear_model.Ridge):
    def fit(self, X: Any, y: Any) -> Any:
        return super().fit(X, np.clip(y, *np.quantile(y, [0.2, 0.8])))


@dataclass(frozen=True)
class Case:
    name: str
    estimator: Any
    theory: str

    def certify(self, rows: int = 256) -> EstimatorCertification:
        """On diabetes, with the target cut into three classes for a classifier."""
        X, y = datasets.load_diabetes(return_X_y=True)
        X, y = scale(X), np.digitize(y, [100, 180]) if is_classifier(self.estimator) else y
        return tfmcert.certify_estimator(self.estimator, X[:rows], y[:rows], X[-QUERIES:])


def _case(estimator: Any, theory: str, note: str = "") -> Case:
    return Case(type(estimator).__name__ + note, estimator, theory)


_KERNEL = gaussian_process.kernels.RBF(5.0) + gaussian_process.kernels.WhiteKernel(0.5)
CASES = [
    _case(dummy.DummyRegressor(), FIXED),
    _case(linear_model.LinearRegression(), FIXED),
    _case(linear_model.Ridge(), FIXED),
    _case(KernelRidge(kernel="rbf"), FIXED),
    _case(neighbors.KNeighborsRegressor(), FIXED),
    _case(
        gaussian_process.GaussianProcessRegressor(_KERNEL, optimizer=None, normalize_y=True), FIXED, ", fixed kernel"
    ),
    Case("Ridge on winsorized labels", WinsorizedRidge(), SEPARABLE),
    _case(linear_model.RidgeCV(np.logspace(-2, 4, 20)), JOINT),
    _case(linear_model.BayesianRidge(), JOINT),
    _case(linear_model.Lasso(), JOINT),
    _case(linear_model.ElasticNet(), JOINT),
    _case(linear_model.OrthogonalMatchingPursuit(), JOINT),
    _case(linear_model.HuberRegressor(), JOINT),
    _case(linear_model.PoissonRegressor(), JOINT),
    _case(PLSRegression(), JOINT),
    _case(svm.SVR(C=100), JOINT),
    _case(gaussian_process.GaussianProcessRegressor(_KERNEL, normalize_y=True), JOINT, ", tuned kernel"),
    _case(tree.DecisionTreeRegressor(max_depth=4), JOINT),
    _case(ensemble.RandomForestRegressor(20), JOINT),
    _case(ensemble.GradientBoostingRegressor(n_estimators=20), JOINT),
    Case(
        "Ridge on log labels, mapped back",
        compose.TransformedTargetRegressor(linear_model.Ridge(), func=np.log, inverse_func=np.exp),
        JOINT,
    ),
    _case(dummy.DummyClassifier(), FIXED),
    _case(neighbors.KNeighborsClassifier(weights="distance"), FIXED),
    _case(linear_model.LogisticRegression(), JOINT),
    _case(LinearDiscriminantAnalysis(), JOINT),
    _case(naive_bayes.GaussianNB(), JOINT),
    _case(ensemble.RandomForestClassifier(20, min_samples_leaf=3), JOINT),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_header("estimator", "theory", "verdict", "joint effect", "floor", "fits")
    for case in CASES:
        found = case.certify()
        mark = "" if found.verdict in CONSISTENT[case.theory] else " (CONTRADICTION)"
        print_row(
            [case.name, case.theory, found.verdict + mark, f"{found.effect:.2g}", f"{found.floor:.1g}", found.fits]
        )
