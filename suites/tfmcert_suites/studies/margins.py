"""`python -m tfmcert_suites.studies.margins` prints the thresholds of the pretrained suite, from the paper's tables.

A fraction p is taken as the angle arcsin(sqrt(p)), whose spread depends little on p. Our mean over three contexts
and the paper's then differ with variance 2 s^2 / 3, with s the contexts' standard deviation. On synthetic_mi they
are also of different random functions. Each threshold lies so far under the paper's mean that, by Student's t and
the union bound, a model like the paper's misses any of the 60 in under 2% of runs.
"""

import numpy as np
import pandas as pd
from scipy.stats import t as student

from tfmcert_suites.experiments.tables import published

FALSE_FAILURES, CONTEXTS = 0.02, 3
RANGE_OF_THREE, RANGE_OF_SIX = 1.693, 2.534
"""The expected range of that many normal draws, in standard deviations."""
OVER_FUNCTIONS = (0.31, 0.48)
"""One miniature's lowest and highest X_sep share over six random functions of the synthetic task."""


def angle(fraction: pd.Series) -> pd.Series:
    return np.arcsin(np.sqrt(fraction))


def thresholds() -> pd.DataFrame:
    paper = published().astype(float)
    shares, drops = (_deviations(paper, figure) for figure in ("x_sep_share", "probe_a_t_drop"))
    # The paper has no ranges for the other two. A_T's share borrows that of X_sep, and X_sep's drop that of A_T.
    bounded = {
        "min_x_sep_share": (paper["x_sep_share"], shares),
        "min_a_t_share": (paper["a_t_share"], shares),
        "min_attention_drop": (paper["attention_x_sep_drop"], drops),
    }
    synthetic = paper.index.get_level_values("table") == "synthetic_mi"
    functions = synthetic * np.ptp(angle(pd.Series(OVER_FUNCTIONS))) / RANGE_OF_SIX
    reach = student.isf(FALSE_FAILURES / len(paper) / len(bounded), len(paper) * (CONTEXTS - 1))
    angles = {
        key: angle(mean) - reach * np.sqrt(2 * (deviation**2 / CONTEXTS + functions**2))
        for key, (mean, deviation) in bounded.items()
    }
    limits = np.sin(pd.DataFrame(angles).clip(lower=0)) ** 2
    # However narrow a range, the share may fall a quarter under the paper's lowest context.
    limits["min_x_sep_share"] = limits["min_x_sep_share"].clip(upper=0.75 * paper["x_sep_share_low"])
    return np.floor(1000 * limits) / 1000


def _deviations(paper: pd.DataFrame, figure: str) -> pd.Series:
    """A range of three says little, so none counts as less than the pooled one. A missing one is its table's widest."""
    own = (angle(paper[f"{figure}_high"]) - angle(paper[f"{figure}_low"])) / RANGE_OF_THREE
    return own.fillna(own.groupby(level="table").transform("max")).clip(lower=np.sqrt((own**2).mean()))


if __name__ == "__main__":
    for (model, table), limits in thresholds().iterrows():
        listed = ", ".join(f"{key} = {limit:.3f}" for key, limit in limits.items())
        print(f'\n[[overrides]]\nmodel = "{model}"\ndataset = "{table}"\nthresholds = {{ {listed} }}')
