"""The paper's method: one double backward pass per column and query. Slow, and the reference for the rest."""

import torch
import torch.nn.functional as F

from tfmcert.derivatives.products import Derivatives, LabelFunction
from tfmcert.progress import Progress, silent

TOGETHER = 16
"""Columns that share a recomputation, where the memory budget calls for one."""


def hessian_by_columns(
    g: LabelFunction, y: torch.Tensor, *, block_scores: bool = False, progress: Progress = silent
) -> torch.Tensor:
    derivatives = Derivatives(g, y, block_scores=block_scores)
    n, queries = len(y), derivatives.queries
    hessians = y.new_empty(queries, n, n)
    for query in range(queries):
        operator = derivatives.hessian_operator(derivatives.only(query))
        for columns in torch.arange(n).split(TOGETHER if derivatives.is_recomputing else 1):
            hessians[query, :, columns] = operator @ F.one_hot(columns, n).T
            progress((query * n + int(columns[-1]) + 1) / (queries * n))
        del operator  # so that two queries' graphs are never held at once
    return hessians
