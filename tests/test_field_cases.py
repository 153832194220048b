"""Failures that users of the model packages have reported, each as the case that tfmcert must get right.

Four more stand with their subjects: wide tables in models/test_adapters.py, the licence gate in
models/test_weights.py and test_plugin.py, and layer norm's sign and shrinking sweeps in derivatives/test_engines.py.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.errors import AssumptionError
from tfmcert.models import registry
from tfmcert.models.model import Model
from tfmcert_controls import separable
from tfmcert_controls.networks import AttentionRegressor


@pytest.fixture
def run(cli, tmp_path):
    """Runs one small context into the folder `name`, and returns the exit code and the records."""

    def run(name, models="tabdpt-v1.2", weights="miniature"):
        keys = dict(models=models, weights=weights, datasets="diabetes", rows=16, contexts=1, queries=2)
        (tmp_path / "grid.toml").write_text("".join(f"{key} = {value!r}\n" for key, value in keys.items()))
        code = cli("run", tmp_path / "grid.toml", "--out", tmp_path / name).code
        return code, [json.loads(path.read_text()) for path in sorted((tmp_path / name / "records").iterdir())]

    return run


def test_new_weights_in_the_same_package_are_told_apart(cli, run, tmp_path):
    """PriorLabs/TabPFN#873: a newer default model scored worse."""
    (_, [old]), (_, [new]) = run("old"), run("new", weights="untrained")
    assert old["inputs"]["packages"] == new["inputs"]["packages"]
    gated = cli("gate --json --summary-only", tmp_path / "new", "--baseline", tmp_path / "old")
    assert gated.code == 1
    assert [change.split(":")[0] for change in gated.json["settings"][0]["differences"]] == ["weights"]


def test_a_baseline_from_another_platform_is_compared_and_named(cli, run, tmp_path):
    """PriorLabs/TabPFN#223: predictions differed by 1.6% between macOS and Linux."""
    run("here")
    cli("gate", tmp_path / "here", "--update-baseline --baseline", path := tmp_path / "baseline.json")
    (record,) = (stored := json.loads(path.read_text()))["records"]
    record["inputs"]["platform"] = "Darwin arm64"
    record["result"]["fingerprint"]["predictions"][0][0] += 0.016
    path.write_text(json.dumps(stored))
    gated = cli("gate", tmp_path / "here", "--baseline", path)
    assert gated.code == 1
    assert "What differs: platform: Darwin arm64 ->" in gated.out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_constant_labels_are_undefined(dtype):
    """PriorLabs/TabPFN#563."""
    with pytest.raises(tfmcert.InputError, match="undefined: no label variance"):
        tfmcert.label_map("tabicl-v2", np.eye(3), np.full(3, 5000, dtype), np.eye(3), "miniature")


@pytest.mark.filterwarnings("ignore:.*would lose precision")
@pytest.mark.parametrize("name", registry.PAPER_MODELS)
def test_the_certificate_does_not_depend_on_the_labels_units(task, name):
    """TabICL's float32 cast would flatten 1e9 plus unit noise. These labels are heavily tied integers."""
    (X, y, X_query), model = task, Model(name, "miniature")
    counts = y[:12].round().astype(int)
    maps = [model.label_map(X[:12], labels, X_query[:1]) for labels in (counts, 1e9 + counts, 1e-9 * counts)]
    plain, *others = (tfmcert.certify(g, g.labels) for g in maps)
    assert plain.verdict == "joint"
    for other in others:
        assert (other.verdict, other.x_sep) == ("joint", pytest.approx(plain.x_sep, rel=1e-4))


def test_float64_that_rounds_inside_gets_the_floor_of_float32(y):
    """PriorLabs/TabPFN#1122: an output cast lowered float64 runs."""
    control = separable(y).extended(1.0)
    true, hidden = tfmcert.certify(control, y), tfmcert.certify(lambda v: control(v.float()).double(), y)
    assert true.floor < hidden.x_sep < hidden.floor
    assert hidden.verdict == "nonlinear"


def test_a_cached_forward_pass_that_is_slightly_off_is_refused(task, monkeypatch):
    """PriorLabs/TabPFN#631: the key-value cache missed the plain prediction by 2.8e-4."""
    adapter = registry.BUILT_IN["tabpfn-v3"]

    def through_a_cache(*arguments, replay=adapter.replay):
        true = replay(*arguments)
        return replace(true, predict=lambda labels: true.predict(labels) + 2.8e-4)

    monkeypatch.setattr(adapter, "replay", through_a_cache)
    with pytest.raises(AssumptionError, match=r"misses the package's own prediction by 0\.00028"):
        tfmcert.label_map("tabpfn-v3", *task, weights="miniature")


def test_a_record_names_the_fit_mode(run):
    _, [record] = run("out", models="tabpfn-v3")
    assert record["result"]["details"]["inference"]["fit_mode"] == "fit_preprocessors"


def test_predictions_from_outside_autograd_are_never_fixed_weights():
    """soda-inria/tabicl#109, PriorLabs/TabPFN#922: `predict` gives no derivatives."""
    X, y = torch.randn(30, 8, generator=torch.Generator().manual_seed(0)), torch.arange(30.0).requires_grad_()
    g = tfmcert.label_map("tabicl-v2", X, y, X[:1], "miniature")
    assert tfmcert.hessian(g, g.labels.requires_grad_()).any()
    with pytest.raises(tfmcert.TfmcertError, match="not connected to the labels"):
        tfmcert.hessian(lambda labels: g(labels).detach(), g.labels)
    assert tfmcert.certify(lambda labels: g(labels).detach(), g.labels).verdict == "undecided"


@pytest.mark.parametrize(
    "spoil",
    [lambda y, _: y.sum() * torch.nan, lambda y, observed: (y - observed).abs().pow(1.5).sum()],
    ids=["NaN predictions", "NaN curvature"],
)
def test_nan_fails_the_gate_and_cannot_be_a_baseline(cli, run, tmp_path, monkeypatch, spoil):
    """soda-inria/tabicl#34: every prediction was NaN, with no error."""
    adapter = registry.BUILT_IN["tabdpt-v1.2"]

    def spoilt(*arguments, replay=adapter.replay):
        true = replay(*arguments)
        return replace(true, predict=lambda y: true.predict(y) + spoil(y, true.labels))

    monkeypatch.setattr(adapter, "replay", spoilt)
    assert run("out")[0] == 3
    assert cli("gate", tmp_path / "out", "--update-baseline --baseline", tmp_path / "baseline.json").code == 3
    assert not (tmp_path / "baseline.json").exists()


def test_one_model_that_cannot_load_is_reported_and_the_rest_go_on(run, monkeypatch):
    """google-research/tabfm#77: the pinned release looked for a file that the hub no longer held."""

    def load(checkpoint, device):
        raise FileNotFoundError("pytorch_model.bin")

    monkeypatch.setattr(registry.BUILT_IN["tabfm"], "load", load)
    code, [measured, failed] = run("out", models=["tabfm", "tabdpt-v1.2"])
    assert (code, "pytorch_model.bin" in failed["error"]) == (3, True)
    assert len(measured["inputs"]["weights"]["sha256"]) == 64


def test_tabfm_is_differentiated_in_float32_though_it_defaults_to_bfloat16():
    """google-research/tabfm#23."""
    model = Model("tabfm", "miniature")
    dtypes = [next(model.estimator(default=default).model.parameters()).dtype for default in (True, False)]
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("engine", ["one-pass", "columns"])
def test_fused_attention_in_its_own_kernel_context(y, engine):
    """pytorch/pytorch#116350: it has no double backward, and enabling the math kernel does not select that."""
    g = AttentionRegressor(len(y))

    def stock():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.autograd.functional.hessian(lambda labels: g(labels)[0], y)

    assert tfmcert.hessian(g, y, engine).any()
    with pytest.raises(RuntimeError, match="not implemented"):  # so torch is as it was before
        stock()
