"""Which statistics of the joint residual tell the known computations apart?

`python -m tfmcert_suites.studies.computations` draws `--seeds` controls of each kind on every table and size.
"""

from dataclasses import asdict, fields
from itertools import combinations, product

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

from tfmcert.data.contexts import draw_context
from tfmcert.data.features import encode_features
from tfmcert.data.sources import PAPER_TABLES, load_table
from tfmcert.geometry.residual import Residuals, Shape
from tfmcert.measure.measurements.computation import control_residuals
from tfmcert_controls.computations import COMPUTATIONS
from tfmcert_suites.studies.markdown import print_header, print_row

SIZES, QUERIES = (32, 64, 128, 256), 4
STATISTICS = [*(field.name for field in fields(Shape)), "likeness"]


def likeness(residuals: Residuals) -> float:
    """The mean cosine between R^2 of two queries. It orders no two kinds reliably, so the measurement leaves it out."""
    squares = np.array([(R @ R).ravel() / np.linalg.norm(R @ R) for R in residuals.matrices])
    return float((squares @ squares.T)[np.triu_indices(len(squares), 1)].mean())


def shapes(seeds: int) -> pd.DataFrame:
    tables, found = [load_table(name) for name in PAPER_TABLES], []
    for seed, (table, rows, _) in enumerate(product(tables, SIZES, range(seeds))):
        context = draw_context(table, rows, QUERIES, seed)
        X, X_query = encode_features(context.X, context.X_query)
        for kind in COMPUTATIONS:
            residuals = control_residuals(kind, X, context.y, X_query, seed)
            found.append({"kind": kind, "rows": rows, "likeness": likeness(residuals), **asdict(residuals.shape())})
    return pd.DataFrame(found)


def main(seeds: int = 6) -> None:
    found = shapes(seeds)
    print("The median, and the 5th to the 95th percentile:\n")
    print_header("control", *STATISTICS)
    for kind, controls in found.groupby("kind", sort=False):
        quantiles = controls[STATISTICS].quantile([0.5, 0.05, 0.95])
        print_row([kind, *("{:.2f} ({:.2f} to {:.2f})".format(*quantiles[name]) for name in STATISTICS)])

    print("\nHow often the first kind has the larger value, from the lowest to the highest over the sizes:\n")
    print_header("kinds", *STATISTICS)
    for first, second in combinations(COMPUTATIONS, 2):
        sizes = [both for _, both in found[found["kind"].isin([first, second])].groupby("rows")]
        areas = [[roc_auc_score(both["kind"] == first, both[name]) for both in sizes] for name in STATISTICS]
        print_row([f"{first}, {second}", *(f"{min(area):.2f} to {max(area):.2f}" for area in areas)])


if __name__ == "__main__":
    typer.run(main)
