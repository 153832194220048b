"""The lemmas again, end to end: through autograd, the engines, the noise floor and the black-box tests."""

from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfmcert
from tfmcert.black_box import designs
from tfmcert.data.synthetic import Stream
from tfmcert.geometry.certificates import Corrections
from tfmcert.geometry.sketch import sketch
from tfmcert_controls import Control, behind_min_max, faint
from tfmcert_controls.hazards import IllConditioned
from tfmcert_controls.strategies import controls, ill_conditioned, labels
from tfmcert_suites.lemmas.properties import SEEDED, tolerance

METHODS = pytest.mark.parametrize("method", ["exact", "sketch"])
GENERIC = labels(min_size=12, shapes=["gaussian"])
VARIED = labels(min_size=8, shapes=["gaussian", "heavy-tailed", "tied"], dtypes=[torch.float64])
SEEDS = st.integers(0, 1000)
VERDICTS = {"affine": "none-found", "separable": "nonlinear", "coupled": "joint"}
BUDGET: dict[str, Any] = {"exact": {}, "sketch": {"products": 12}}


@SEEDED
@given(controls(at=labels(dtypes=[torch.float64])), st.sampled_from(["one-pass", "columns"]))
def test_engines_match_the_closed_form(control: Control, engine: Any) -> None:
    assert (tfmcert.hessian(control, control.labels, engine)[0] - control.hessian()).norm() <= tolerance(control)


@METHODS
@SEEDED
@given(control=controls("affine"))
def test_nothing_is_found_in_an_affine_map(method: Any, control: Control) -> None:
    result = tfmcert.certify(control, control.labels, method, **BUDGET[method])
    assert (result.verdict, result.a_t_share, result.x_sep_share) == ("none-found", 0, 0), result.reason


@METHODS
@SEEDED
@given(control=controls("separable"))
def test_a_separable_map_is_never_joint(method: Any, control: Control) -> None:
    result = tfmcert.certify(control, control.labels, method, **BUDGET[method])
    assert result.verdict in ("nonlinear", "none-found"), result.reason
    assert result.x_sep_lower <= result.floor


@METHODS
@settings(SEEDED, max_examples=50)
@given(control=controls(at=GENERIC, max_strength=10))
def test_each_class_gets_its_verdict(method: Any, control: Control) -> None:
    assert tfmcert.certify(control, control.labels, method, **BUDGET[method]).verdict == VERDICTS[control.kind]


@METHODS
@pytest.mark.filterwarnings("ignore:falling back")
@settings(SEEDED, max_examples=25)
@given(g=ill_conditioned(st.one_of(controls("affine"), controls("separable"))))
def test_ill_conditioning_gives_no_false_verdict(method: Any, g: IllConditioned) -> None:
    verdict = tfmcert.certify(g, g.control.labels, method, **BUDGET[method]).verdict
    assert verdict not in {"affine": ("joint", "nonlinear"), "separable": ("joint",)}[g.control.kind]


@METHODS
@settings(SEEDED, max_examples=6)
@given(y=GENERIC, seed=SEEDS)
def test_a_faint_interaction_is_found(method: Any, y: torch.Tensor, seed: int) -> None:
    control = faint(y, 1e-3 if y.dtype == torch.float32 else 1e-11, seed)
    assert tfmcert.certify(control, y, method, **BUDGET[method]).verdict == "joint"


@METHODS
@settings(SEEDED, max_examples=10)
@given(control=controls(at=GENERIC))
def test_each_class_gets_its_verdict_behind_min_max(method: Any, control: Control) -> None:
    result = tfmcert.certify(behind_min_max(control), control.labels, method, scaling="min-max", **BUDGET[method])
    assert result.verdict == VERDICTS[control.kind], result.reason


@settings(SEEDED, max_examples=300)
@given(controls(), st.integers(8, 32), SEEDS)
def test_the_sketch_never_exceeds_the_exact_value(control: Control, products: int, seed: int) -> None:
    H = control.hessian().numpy()
    seen = sketch(Corrections(control.labels), H.__matmul__, products, np.random.default_rng(seed)).seen
    exact = tfmcert.certificates(H, control.labels)
    assert seen.a_t_lower <= exact.a_t + tolerance(control)
    assert seen.x_sep_lower <= exact.x_sep * (1 + 1e-3) + tolerance(control)


def _contrast(control: Control, contrast: designs.Contrast) -> float:
    values = [float(control(torch.as_tensor(point))) for point in contrast.labels]
    return abs(float(np.dot(contrast.coefficients, values))) / control.scale


def _block_permutation(control: Control, seed: int) -> designs.Contrast:
    y = control.labels.numpy()
    return designs.block_permutation(y, np.unique(y, return_inverse=True)[1], Stream(seed))


@SEEDED
@given(st.one_of(controls("affine", at=VARIED), controls("separable", at=VARIED)), SEEDS)
def test_block_permutation_is_zero_one_label_at_a_time(control: Control, seed: int) -> None:
    assert _contrast(control, _block_permutation(control, seed)) < 1e-10


@SEEDED
@given(controls("affine", at=VARIED), SEEDS)
def test_both_fixed_weight_designs_are_zero_for_fixed_weights(control: Control, seed: int) -> None:
    y, permuted = control.labels.numpy(), _block_permutation(control, seed).labels[0]
    assert _contrast(control, designs.two_diameters(y, permuted, Stream(seed))) < 1e-10
    arrangements = designs.three_labels(y, Stream(seed))
    assert arrangements
    assert _contrast(control, arrangements) < 1e-10


class _AsEstimator:
    def __init__(self, control: Control) -> None:
        self.control = control

    def fit(self, X: Any, y: Any) -> None:
        self.value = float(self.control(torch.as_tensor(y))) / self.control.scale

    def predict(self, X: Any) -> Any:
        return [self.value]


@SEEDED
@given(controls(at=labels(min_size=16, shapes=["gaussian"], dtypes=[torch.float64]), max_strength=1))
def test_each_class_gets_its_verdict_as_a_black_box(control: Control) -> None:
    y = control.labels.numpy()
    result = tfmcert.certify_estimator(_AsEstimator(control), np.zeros((len(y), 1)), y, np.zeros((1, 1)))
    assert result.verdict == VERDICTS[control.kind]
