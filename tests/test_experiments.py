"""Each of the paper's experiments: its protocol, and a smoke run through the command line."""

import json

import pytest
import torch

from tfmcert.grid.reading import read_grid
from tfmcert.models.random_copy import random_copy
from tfmcert.models.weights import architecture_of
from tfmcert_suites.experiments import EXPERIMENTS, GRIDS

# One list of options serves every experiment, though each reads only some of them.
pytestmark = pytest.mark.filterwarnings("ignore:.* is ignored:tfmcert.TfmcertWarning")

SMALL = "--model tabdpt-v1.2 --data diabetes --set rows=16 --set queries=2 --set probes=8 --set draws=24 --set copies=2"
SMOKE = {
    "controlled-models": "--model controlled-token --model controlled-label-linear --set rows=8 --set steps=4",
    "default-predictions": "--model tabdpt-v1.2 --set rows=16 --set budget=24",
}
# Settings and contexts by Table 5, and a claim that needs every figure of the experiment.
PROTOCOLS = {
    "exact-hessian": (20, 3, "mean attention drop of X_sep"),
    "first-order": (32, 3, "LS over the settings"),
    "probes": (16, 3, "and its 95th percentile"),
    "forward-differences": (16, 3, "median error over the settings"),
    "validation": (10, 1, "highest median error"),
    "readout-head": (4, 2, "the lowest ratio"),
    "default-predictions": (6 + 2, 2, "and complete over single"),
    "context-size": (6 * 4 + 4 * 3, 2, "largest factor by which R_T varies with the rows"),
    "random-copies": (10 + 10 * 12 + 4 * 12, 1, "unit gains: X_sep share"),
    "attention-entropy": (4 + 12, 1, "matched copies of tabdpt-v1.2: highest X_sep share"),
    "attention-patch": (16, 1, "median NMSE ratio"),
    "controlled-models": (6 * 3, 3, "label-linear over token injection"),
    "surrogates": (16 + 21, 1, "replacement raises the error"),
    "comparators": (28, 1, "the ridge surrogate is worse than it"),
    "local-model": (9 + 9, 1, "construction: its Δperm over the model's"),
}


def test_the_list(cli):
    listed = [line.split()[0] for line in cli("reproduce --list").out.splitlines()[2:]]
    assert listed == list(PROTOCOLS) == [experiment.name for experiment in EXPERIMENTS]


@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_default_is_the_papers_protocol(name):
    settings = read_grid(GRIDS / f"{name}.toml")
    assert (len(settings), max(setting.contexts for setting in settings)) == PROTOCOLS[name][:2]
    assert {s.weights.partition(":")[0] for s in settings} <= {"pretrained", "random", "random-unit-gain"}
    quick = [s for s in read_grid(GRIDS / f"{name}.toml", quick=True) if not s.model.startswith("controlled")]
    assert all("pretrained" not in s.all_weights and s.data.startswith(("synthetic", "diabetes")) for s in quick)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_smoke(cli, tmp_path, name):
    done = cli("reproduce", name, "--quick --out", tmp_path, SMOKE.get(name, SMALL))
    assert done.code == 0, done.err
    page = (tmp_path / "results.md").read_text()
    ours = next(line for line in page.splitlines() if line.startswith(f"| {PROTOCOLS[name][2]} |")).split(" | ")[1]
    assert any(character.isdigit() for character in ours)
    assert ("trained from scratch" if name == "controlled-models" else "trained miniature") in done.out
    assert "Protocol: the quick form; models = " in done.out
    assert (tmp_path / f"{name}.png").exists() == (name in ("surrogates", "controlled-models"))
    assert cli("gate", tmp_path).code == 0


def test_it_resumes_and_cites_the_papers_figure(cli, tmp_path):
    command = "reproduce first-order --weights miniature --model tabdpt-v1.2 --data synthetic_mi --set contexts=1"
    first, second = (cli(command, "--set rows=16 --out", tmp_path) for _ in range(2))
    (record,) = (tmp_path / "records").iterdir()
    assert f"{json.loads(record.read_text())['result']['figures']['ls']:.3f} (0.925)" in first.out
    assert "0 measured, 1 unchanged" in second.out


def test_without_weights_it_says_so_and_shows_no_figure(cli, tmp_path):
    done = cli("reproduce validation --model tabicl-v2 --data diabetes --out", tmp_path)
    assert (done.code, "could not download" in done.err, "none could be used" in done.out) == (3, True, True)
    assert "|" not in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("probe --quick", "did you mean 'probes'"),
        ("probes --set row=3", "the nearest valid one is 'rows'"),
        ("probes --set rows", "KEY=VALUE"),
        ("readout-head --quick --model tabicl-v2 --data diabetes --set rows=8", "no nonlinear head"),
        ("controlled-models --quick --data diabetes --model controlled-token", "trained on one of gp_gaussian"),
        ("controlled-models --model controlled-tokens", "did you mean 'controlled-token'"),
    ],
)
def test_a_mistake_is_named(cli, tmp_path, arguments, cause):
    done = cli("reproduce", arguments, "--out", tmp_path)
    assert (done.code, cause in done.err) == (2, True), done.err


@pytest.mark.parametrize("model", ["tabicl-v2", "tabpfn-v3", "tabpfn-v2.6", "tabfm", "tabdpt-v1.2"])
def test_unit_gains_are_tried_wherever_they_change_the_weights(model):
    paper, unit = (
        random_copy(architecture_of(model), "miniature", 0, unit_gains=u).state_dict() for u in (False, True)
    )
    tried = {s.model for s in read_grid(GRIDS / "random-copies.toml") if s.variant == "unit gains"}
    assert any(not torch.equal(paper[name], unit[name]) for name in paper) == (model in tried)
