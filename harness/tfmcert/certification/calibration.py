"""The paper's Table 3: every statistic on maps whose class is known, through the code that models use."""

from dataclasses import asdict, dataclass

import torch

from tfmcert.certification.certify import certify
from tfmcert.certification.first_order import permutation_statistics
from tfmcert.data.synthetic import Stream
from tfmcert.verdict import Verdict
from tfmcert_controls import Control, affine, coupled, separable, standardized

EXPECTED: dict[str, Verdict] = {"affine": "none-found", "separable": "nonlinear", "coupled": "joint"}


@dataclass(frozen=True)
class Calibration:
    control: str
    precision: str
    verdict: Verdict
    passed: bool
    delta_perm: float
    tangent_norm: float
    a_t: float
    x_sep: float
    ls: float
    delta_perm_perp: float
    floor: float


def calibrate(rows: int = 256, seed: int = 0) -> list[Calibration]:
    """The two null controls carry a term that vanishes on the manifold, which fools the raw statistics."""
    labels = standardized(torch.as_tensor(Stream(seed).normal(rows)))
    controls = []
    for y in (labels, labels.float()):
        controls += [affine(y, seed).extended(1.0, seed), separable(y, seed).extended(0.25, seed), coupled(y, seed)]
    return [_calibrate(control) for control in controls]


def _calibrate(control: Control) -> Calibration:
    result = certify(control, control.labels)
    return Calibration(
        control=control.kind,
        precision=str(control.labels.dtype).removeprefix("torch."),
        verdict=result.verdict,
        passed=result.verdict == EXPECTED[control.kind],
        tangent_norm=result.tangent_norm,
        a_t=result.a_t,
        x_sep=result.x_sep,
        floor=result.floor,
        **asdict(permutation_statistics(control, control.labels)),
    )
