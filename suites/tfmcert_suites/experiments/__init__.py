"""The paper's experiments. Each is a grid file in `grids`, and a function that sets its results beside the paper's."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tfmcert.measure.declarations import Plot, Sheet
from tfmcert.report.experiment import Experiment

GRIDS = Path(__file__).with_name("grids")
CATALOGUE = (
    ("exact-hessian", "certificates", "Tables 2, 8, 9; C.4", "shares, attention drops and the operator split"),
    ("first-order", "certificates", "A.4, Table 7", "naive and corrected permutation statistics"),
    ("probes", "certificates", "B.3, Tables 7, 9", "A_T and the attention drop from paired probes"),
    ("forward-differences", "checks", "A.5, C.1, Eq. 8", "the curvature against differences of predictions"),
    ("validation", "checks", "B.3, Table 6", "eager Hessian products against the native kernels"),
    ("readout-head", "checks", "C.1", "the certificates before the softmax head"),
    ("default-predictions", "checks", "C.2", "each package's default ensemble, as a black box"),
    ("context-size", "certificates", "C.1", "R_T and the X_sep share against the number of rows"),
    ("random-copies", "training", "C.3", "trained networks against untrained copies"),
    ("attention-entropy", "training", "C.3", "copies with the trained network's attention entropy"),
    ("attention-patch", "checks", "C.4", "predictions under cached attention scores"),
    ("controlled-models", "controlled", "C.5", "small transformers with the labels wired in differently"),
    ("controlled-extension", "controlled", "C.5", "five of those wirings, with five seeds"),
    ("surrogates", "fixed_weights", "C.6, Table 10, Figure 3", "how much a fixed-weight surrogate explains"),
    ("comparators", "fixed_weights", "C.6", "four tuned label-linear smoothers"),
    ("local-model", "fixed_weights", "C.6", "a label-adaptive local-linear model"),
)


def _present(module: str, name: str, findings: Any) -> Iterable[Sheet | Plot]:
    """Imported late, so that listing the experiments loads neither pandas nor matplotlib."""
    from tfmcert_suites.experiments.fairness import fairly

    return fairly(
        resolve_name(f"{__name__}.{module}:{name.replace('-', '_')}")(findings), findings, GRIDS / f"{name}.toml"
    )


EXPERIMENTS = [
    Experiment(name, source, subject, GRIDS / f"{name}.toml", partial(_present, module, name))
    for name, module, source, subject in CATALOGUE
]
