"""synthetic_mi, the paper's multi-index task (appendix B.2)."""

from typing import Literal

import numpy as np
import pandas as pd

from tfmcert.data.stream import Stream

ROWS, FEATURES, BUMPS = 8192, 16, 6
BUMP_WIDTH, NOISE = 0.2, 0.05


def synthetic_mi(scaling: Literal["rows", "columns"] = "rows", indices: int = 4, seed: int = 0) -> pd.DataFrame:
    """Gaussian bumps along a few random directions of the unit cube; the target `y` comes last.

    `rows` gives each direction unit length, as in the certificate experiments. `columns` divides all of them
    by their largest absolute column sum, as in the others.
    """
    stream = Stream(seed)
    A = stream.normal(indices, FEATURES)
    A /= np.linalg.norm(A, axis=1, keepdims=True) if scaling == "rows" else np.abs(A).sum(0).max()
    heights = stream.normal(indices, BUMPS)
    centres = 0.5 * A.sum(1, keepdims=True) + 1.2 * stream.uniform(indices, BUMPS) - 0.6
    X = stream.uniform(ROWS, FEATURES)
    bumps = heights * np.exp(-(((X @ A.T)[..., None] - centres) ** 2) / (2 * BUMP_WIDTH**2))
    y = bumps.sum((1, 2)) + NOISE * stream.normal(ROWS)
    # The last bits of exp and of a matrix product depend on the platform; six decimals do not.
    return pd.DataFrame(X, columns=[f"x{column}" for column in range(FEATURES)]).assign(y=y.round(6))
