import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tfmcert
from tfmcert.black_box.refitting import Refitter
from tfmcert.certification.validation import validate
from tfmcert.errors import AssumptionError, UnavailableError
from tfmcert.estimator import predict
from tfmcert.models import registry
from tfmcert.models.model import Model

TABDPT_1_3 = Path(sys.prefix) / "tabdpt-1.3"


def loaded(name, weights):
    try:
        return Model(name, weights)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_one_pass_matches_columns(name, task):
    X, y, X_query = task
    g = loaded(name, "untrained").label_map(X[:10], y[:10], X_query[:2])
    for block_scores in (False, True):
        fast, plain = (tfmcert.hessian(g, g.labels, e, block_scores=block_scores) for e in ("one-pass", "columns"))
        assert (fast - plain).norm() <= 1e-4 * plain.norm()
        assert plain.norm() > 0


@pytest.mark.skipif(not TABDPT_1_3.is_dir(), reason="`make test` installs tabdpt 1.3 beside 1.2")
def test_tabdpt_1_3_under_its_own_release():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", "tabdpt-v1.3"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TABDPT_1_3)}, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("name", [*registry.PAPER_MODELS, "tabpfn-v3.5"])
def test_a_miniature_validates_and_reproduces_its_package(name, task):
    X, y, X_query = task
    model, X, raw = Model(name, "miniature"), X.copy(), 50 + 7 * y
    X[3, 1] = np.nan
    g = model.label_map(X, raw, X_query[:1])
    model.label_map(X[:20], y[:20], X_query)  # a later context must not disturb an earlier map
    estimator = model.estimator(default=False)
    estimator.fit(X, raw)
    np.testing.assert_allclose(g.to_raw(g(g.labels)), estimator.predict(X_query[:1]), atol=1e-3)
    assert float(g.labels.square().sum()) == pytest.approx(len(y) - model.adapter.ddof, abs=1e-3)
    assert validate(g, g.labels).passed


@pytest.mark.parametrize("name", registry.PAPER_MODELS)
def test_refitting_the_default_ensemble_reads_no_weights_and_keeps_no_state(name, task, monkeypatch):
    X, y, X_query = (values[:12] for values in task)
    model = Model(name, "miniature")
    fresh, fit = model.estimator(default=True), Refitter(lambda: model.estimator(default=True), X, X_query)
    fresh.fit(X, y[::-1].copy())
    fit(y)
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: pytest.fail("weights were reloaded"))
    np.testing.assert_array_equal(fit(y[::-1].copy()), predict(fresh, X_query))


@pytest.mark.parametrize(("name", "offset", "scale"), [("tabicl-v2", 1e9, 1.0), ("tabdpt-v1.2", 0.0, 1e-9)])
def test_label_units_do_not_matter_and_lost_precision_is_reported(name, offset, scale, task):
    X, y, X_query = task
    model = Model(name, "miniature")
    plain = model.label_map(X, y, X_query)
    with pytest.warns(tfmcert.TfmcertWarning, match="would lose precision"):
        g = model.label_map(X, offset + scale * y, X_query)
    torch.testing.assert_close(g(g.labels), plain(plain.labels))
    np.testing.assert_allclose((g.to_raw(g(g.labels)) - offset) / scale, plain.to_raw(plain(plain.labels)), atol=1e-4)


def test_a_wide_table_is_repeatable_and_leaves_the_generator_alone(task):
    X, state = np.random.default_rng(0).normal(size=(122, 140)), torch.get_rng_state()
    first, second = (tfmcert.label_map("tabdpt-v1.2", X[2:], X[2:, 0], X[:2], "miniature") for _ in range(2))
    assert torch.equal(first(first.labels), second(second.labels))
    assert torch.equal(torch.get_rng_state(), state)


def test_text_columns(task):
    X, y, _ = task
    frame = pd.DataFrame({"x": X[:, 0], "sign": np.where(X[:, 1] > 0, "plus", "minus")})
    text = tfmcert.label_map("TabICL-v2", frame, pd.Series(y), frame[:2], "miniature")
    coded = np.stack([X[:, 0], X[:, 1] > 0], axis=1)
    assert torch.equal(text(text.labels), tfmcert.label_map("tabicl-v2", coded, y, coded[:2], "miniature")(text.labels))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda replay: replace(replay, labels=replay.labels.flip(0)), "standardized labels in row order"),
        (lambda replay: replace(replay, labels=replay.labels.clamp(-1, 1)), "standardized labels in row order"),
        (lambda replay: replace(replay, package_prediction=replay.package_prediction + 0.01), "misses the package's"),
        (lambda replay: replace(replay, package_prediction=replay.package_prediction * np.nan), "predicts NaN"),
        (lambda replay: replay.renamed_attribute, "could not be captured"),
    ],
)
def test_a_release_that_breaks_an_assumption_fails_loudly(task, monkeypatch, change, cause):
    adapter = registry.BUILT_IN["tabicl-v2"]
    replay = adapter.replay
    monkeypatch.setattr(adapter, "replay", lambda *args: change(replay(*args)))
    with pytest.raises(AssumptionError, match=cause):
        tfmcert.label_map("tabicl-v2", *task, weights="miniature")


def test_a_third_party_model_from_the_docs(tmp_path, monkeypatch, cli):
    example = Path(__file__).parents[2] / "docs" / "recipe" / "smoother_adapter.py"
    (tmp_path / "smoother-1.0.dist-info").mkdir()
    (tmp_path / "smoother-1.0.dist-info/METADATA").write_text("Name: smoother\nVersion: 1.0\n")
    (tmp_path / "smoother-1.0.dist-info/entry_points.txt").write_text(
        "[tfmcert.models]\nsmoother = smoother_adapter:ADAPTER\n"
    )
    torch.save({"bandwidth": torch.tensor(2.0)}, tmp_path / "smoother.pt")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(example.parent)
    assert "smoother 1.0" in cli("models").out
    result = cli("certify smoother --data diabetes --rows 40 --contexts 1 --json --weights", tmp_path / "smoother.pt")
    assert result.json["verdict"] == "none-found"
