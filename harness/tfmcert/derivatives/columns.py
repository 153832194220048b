"""The paper's method: one double backward pass per column and query. Slow, and the reference for the rest."""

import torch

from tfmcert.derivatives.products import Derivatives, LabelFunction
from tfmcert.progress import Progress, silent


def hessian_by_columns(
    g: LabelFunction, y: torch.Tensor, *, block_scores: bool = False, progress: Progress = silent
) -> torch.Tensor:
    derivatives = Derivatives(g, y, block_scores=block_scores)
    n, queries = len(y), derivatives.queries
    hessians = y.new_empty(queries, n, n)
    for query in range(queries):
        operator = derivatives.hessian_operator(derivatives.only(query))
        for column, direction in enumerate(torch.eye(n)):
            hessians[query, :, column] = operator @ direction
            progress((query * n + column + 1) / (queries * n))
        del operator  # so that two queries' graphs are never held at once
    return hessians
