"""Relations among the outputs that only TabPFN offers."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from tfmcert.contracts.contract import Pair
from tfmcert.contracts.use import Use


def output_types(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Each output is the same alone as in the full one, whose distribution has that mean and that median."""
    model = use.fit(X, y)
    full, names = model.predict(Q, output_type="full"), ("mean", "median", "mode")
    distribution, logits = full["criterion"], full["logits"]
    found = [*(full[name] for name in names), *full["quantiles"], full["quantiles"][4]]
    expected = [*(model.predict(Q, output_type=name) for name in names), *model.predict(Q, output_type="quantiles")]
    derived = [summary(logits.to(distribution.borders)).cpu() for summary in (distribution.mean, distribution.median)]
    return [*found, *derived], [*expected, full["median"], full["mean"], full["median"]]


def log_score(use: Use, X: Any, y: Any, Q: Any, covers: bool) -> Pair:
    """The borders ascend, and the density is positive over the range of the labels. A baseline keeps its tails."""
    full = use.fit(X, y).predict(Q, output_type="full")
    distribution, logits = full["criterion"], full["logits"]
    assert (distribution.borders.diff() > 0).all(), "the borders of the buckets do not ascend"
    assert (logits.double().exp().sum(-1) - 1).abs().max() < 1e-3, "the buckets' probabilities do not sum to one"
    values = np.append(np.quantile(y, [0, 0.5, 1]), y.mean() + y.std() * np.array([-4.1, -2.1, 4.1]))
    scores = [
        distribution(logits.to(value), value.expand(len(Q))) for value in torch.tensor(values).to(distribution.borders)
    ]
    assert not covers or torch.stack(scores[:3]).isfinite().all(), "a label of the context has no density"
    # Not far past 60 nats float32 underflows, and that is no fault.
    kept = torch.stack(scores).clamp(max=60).asinh().cpu().numpy()
    return kept, kept


def logits(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """With one member, the probabilities are the softmax of the logits, and of the raw ones over the temperature."""
    model = use.fit(X, y)
    scores = np.stack([model.predict_logits(Q), model.predict_raw_logits(Q)[0] / 0.5])
    return torch.tensor(scores).softmax(-1).numpy(), [use.ask(model, Q)] * 2


def saved(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fitted state that is saved and loaded gives the same answers, as does the original. No other file changes."""
    model = use.fit(X, y)
    expected = use.ask(model, Q)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tabpfn_fit")
        neighbours = {path.with_suffix(suffix) for suffix in ("", ".zip", ".tmp")}
        for neighbour in neighbours:
            neighbour.write_text("kept")
        # A folder may be named like the file, and must then be left as it is too.
        (inner := Path(folder, "inner.tabpfn_fit")).mkdir()
        model.save_fit_state(path)
        model.save_fit_state(inner / path.name)
        assert set(Path(folder).iterdir()) == {path, inner, *neighbours}, (
            "saving removed a neighbouring file, or left one"
        )
        assert all(each.read_bytes() == b"kept" for each in neighbours), "saving overwrote a neighbouring file"
        loaded = type(model).load_from_fit_state(path, device=model.device)
    return [use.ask(loaded, Q), use.ask(model, Q)], [expected, expected]


def several_tables(use: Use, X: Any, y: Any, Q: Any, method: str) -> Pair:
    """Tables that are predicted in one batch get the answers that each gets alone."""
    model = use.make()
    if not hasattr(model, method):
        raise SkipTest(f"this release has no {method}")
    other = 2 * X[::-1], (3 * y + 9 if y.dtype.kind == "f" else y), 2 * Q
    found = getattr(model, method)(*([first, second] for first, second in zip((X, y, Q), other, strict=True)))
    return np.stack(found), np.stack([use.usual(X, y, Q), use.usual(*other)])


def embeddings(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A query's embedding is the same alone as in a batch."""
    model = use.fit(X, y)
    together = model.get_embeddings(Q)
    return np.reshape(model.get_embeddings(Q[1:2]), together[:, 1].shape), together[:, 1]


def in_chunks(use: Use, X: Any, y: Any, Q: Any, setting: str, value: int) -> Pair:
    """The answers are the same when a limit in the package's settings is low enough to split the work."""
    from tabpfn.settings import settings

    if not hasattr(settings.tabpfn, setting):
        raise SkipTest(f"this release has no {setting}")
    expected, before = use.usual(X, y, Q), getattr(settings.tabpfn, setting)
    setattr(settings.tabpfn, setting, value)
    try:
        return use.answer(X, y, Q), expected
    finally:
        setattr(settings.tabpfn, setting, before)
