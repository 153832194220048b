"""Maps whose labels interact for a known reason: the three that the paper's discussion names, and an output link.

Each takes standardized features of the context (n, features) and of the queries, the labels (n,) at which it will
be measured, and a generator that draws its features, widths and variety. It returns labels (n,) to predictions.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

LabelFunction = Callable[[Tensor], Tensor]
CANDIDATES = 12


def task_inference(X: Tensor, X_query: Tensor, labels: Tensor, generator: Generator) -> LabelFunction:
    """Gaussian processes on different features, widths and noise, weighted by their evidence.

    The evidence is tempered to unit spread at `labels`, since one candidate would otherwise take all the weight.
    """
    n, grams, crosses = len(X), [], []
    for _ in range(CANDIDATES):
        kernel = _closeness(X, X_query, generator).exp()
        grams.append(kernel[:n] + generator.uniform(0.05, 0.5) * torch.eye(n))
        crosses.append(kernel[n:])
    inverses, volumes = torch.stack(grams).inverse(), torch.stack(grams).logdet()
    weights = torch.stack(crosses) @ inverses

    def evidence(y: Tensor) -> Tensor:
        return -((inverses @ y) @ y + volumes) / 2

    temperature = evidence(labels).std()
    return lambda y: (evidence(y) / temperature).softmax(0) @ (weights @ y)


def local_reweighting(X: Tensor, X_query: Tensor, _: Tensor, generator: Generator) -> LabelFunction:
    """A kernel mean that either discounts labels far from it, or favours high ones as the paper's local model does."""
    closeness = _closeness(X, X_query, generator)[len(X) :]
    strength, robust = generator.uniform(0.5, 1.5), generator.random() < 0.5

    def predict(y: Tensor) -> Tensor:
        if not robust:
            return (closeness + strength / 2 * y).softmax(1) @ y
        mean = closeness.softmax(1) @ y
        for _ in range(3):
            mean = (closeness - (strength * (y - mean[:, None]) ** 2).log1p()).softmax(1) @ y
        return mean

    return predict


def mixed_representations(X: Tensor, X_query: Tensor, _: Tensor, generator: Generator) -> LabelFunction:
    """Each row's token is a saturating function of its neighbours' labels, and a query averages the tokens near it."""
    mixing = _closeness(X, X_query, generator)[: len(X)].softmax(1)
    reading, strength = _closeness(X, X_query, generator)[len(X) :].softmax(1), generator.uniform(1, 2)
    return lambda y: reading @ (strength * mixing @ y).tanh()


def output_link(X: Tensor, X_query: Tensor, _: Tensor, generator: Generator) -> LabelFunction:
    """h(a . y): kernel ridge regression, with nothing but a softplus after it."""
    n, kernel = len(X), _closeness(X, X_query, generator).exp()
    weights = torch.linalg.solve(kernel[:n] + generator.uniform(0.05, 0.5) * torch.eye(n), kernel[n:].T).T
    return lambda y: (weights @ y).exp().log1p()


def _closeness(X: Tensor, X_query: Tensor, generator: Generator) -> Tensor:
    """-|x - x'|^2 / 2 h^2 on up to three random features, from all rows to the context: shape (n + queries, n).

    h is between a fifth and a half of the root mean square distance.
    """
    varying = np.flatnonzero(X.std(0).numpy())
    columns = generator.choice(varying, min(len(varying), int(generator.integers(1, 4))), replace=False)
    squares = torch.cdist(torch.cat([X, X_query])[:, columns], X[:, columns]) ** 2
    return -squares / (2 * generator.uniform(0.2, 0.5) ** 2 * squares[: len(X)].mean())


COMPUTATIONS: dict[str, Callable[[Tensor, Tensor, Tensor, Generator], LabelFunction]] = {
    "task inference": task_inference,
    "local reweighting": local_reweighting,
    "mixed representations": mixed_representations,
    "output link": output_link,
}
