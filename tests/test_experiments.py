"""Each of the paper's experiments: its protocol, its summary of the paper's own figures, and a small run."""

import json
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
import torch

from tfmcert.grid.reading import read_grid
from tfmcert.measure.record import Result
from tfmcert.models.random_copy import random_copy
from tfmcert.models.weights import architecture_of
from tfmcert.report.experiment import Finding, Findings, find_experiment
from tfmcert_suites.experiments import EXPERIMENTS, GRIDS
from tfmcert_suites.experiments.tables import published
from tfmcert_suites.studies import margins

# One list of options serves every experiment, though each reads only some of them.
pytestmark = pytest.mark.filterwarnings("ignore:.* is ignored:tfmcert.TfmcertWarning")

SMALL = "--model tabdpt-v1.2 --data diabetes --set rows=16 --set queries=2 --set probes=8 --set draws=36 --set copies=1"
WIRINGS = "--model controlled-token --model controlled-label-linear --set rows=8 --set steps=1"
ARGUMENTS = {
    "controlled-models": WIRINGS,
    "controlled-extension": WIRINGS,
    "default-predictions": "--model tabdpt-v1.2 --set rows=16 --set budget=24",
    "context-size": "--model tabdpt-v1.2 --set probes=8 --set variants=[{name='a',rows=8},{name='b',rows=16}]",
}
# Settings and contexts, by the paper's Table 5.
PROTOCOLS = {
    "exact-hessian": (20, 3),
    "first-order": (32, 3),
    "probes": (16, 3),
    "forward-differences": (16, 3),
    "validation": (10, 1),
    "readout-head": (4, 2),
    "default-predictions": (6 + 2, 2),
    "context-size": (6 * 4 + 4 * 3, 2),
    "random-copies": (10 + 10 * 12 + 4 * 12, 1),
    "attention-entropy": (6 + 6 * 3, 1),
    "attention-patch": (16, 1),
    "controlled-models": (6 * 3, 3),
    "controlled-extension": (75 // 5, 5),
    "surrogates": (16 + 21 + 2, 1),
    "comparators": (28, 1),
    "local-model": (9 + 9, 1),
}


def quotient(top, bottom):
    return lambda figure: figure(*top) / figure(*bottom)


def linear_over_token():
    return quotient(("mse", "label-linear"), ("mse", "token"))


# A row of the page, what it must be by the records, and figures that the mathematics bounds.
CLAIMS = {
    "exact-hessian": (
        "mean attention drop of X_sep",
        lambda figure: figure("attention_x_sep_drop"),
        {"attention_x_sep_drop": (0.1, 1), "x_sep_share": (0.1, 1)},
    ),
    "first-order": ("LS over the settings", lambda figure: figure("ls"), {"ls": (0.01, 1)}),
    "probes": (
        "mean attention drop of the tangent norm",
        lambda figure: figure("probe_projected_drop"),
        {"probe_projected_drop": (0.1, 1), "probe_a_t_share": (0.5, 1)},
    ),
    "forward-differences": (
        "median error over the settings",
        lambda figure: figure("forward_error"),
        {"forward_error": (0, 0.05), "pairwise_response": (0.001, 1)},
    ),
    "validation": (
        "highest median error",
        lambda figure: figure("validation_median_error"),
        {"validation_passed": (1, 1)},
    ),
    "readout-head": ("the lowest ratio", quotient(["head_x_sep_share"], ["x_sep_share"]), {"head_joint": (1, 1)}),
    "default-predictions": (
        "and complete over single",
        quotient(["bumps_response"], ["bumps_single_response"]),
        {"bumps_factor": (1, np.inf)},
    ),
    "context-size": (
        "largest factor by which R_T varies with the rows",
        lambda figure: np.exp(abs(np.log(figure("probe_r_t", "[a]") / figure("probe_r_t", "[b]")))),
        {},
    ),
    "random-copies": (
        "unit gains: X_sep share",
        lambda figure: figure("x_sep_share", "unit gains"),
        {},
    ),
    "attention-entropy": (
        "matched copies of tabdpt-v1.2: highest X_sep share",
        lambda figure: figure("x_sep_share", "matched"),
        {},
    ),
    "attention-patch": (
        "shift under zero-label scores over six permutations, by model",
        lambda figure: figure("patch_permuted_shift"),
        {"patch_replay_shift": (0, 1e-4), "patch_permuted_shift": (0.01, 10)},
    ),
    "controlled-models": ("label-linear over token injection", linear_over_token(), {}),
    "controlled-extension": ("one-sided: label-linear over token injection", linear_over_token(), {}),
    "surrogates": (
        "median R², permutations",
        lambda figure: figure("r2_permutation"),
        {"r2_nadaraya_watson": (0.999, 1), "taylor_order": (1.5, 2.5)},
    ),
    "comparators": (
        "its median NMSE less the model's",
        lambda figure: figure("comparator_best") - figure("replacement_model_nmse"),
        {},
    ),
    "local-model": (
        "median held-out R² of the sensitivities",
        lambda figure: figure("local_sensitivity_r2", "[fit]"),
        {"local_class_r2": (0.8, 1)},
    ),
}


def test_the_list(cli):
    listed = [line.split()[0] for line in cli("reproduce --list").out.splitlines()[2:]]
    assert listed == list(PROTOCOLS) == [experiment.name for experiment in EXPERIMENTS]


@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_default_is_the_papers_protocol(name):
    settings = read_grid(GRIDS / f"{name}.toml")
    assert (len(settings), max(setting.contexts for setting in settings)) == PROTOCOLS[name]
    assert {s.weights.partition(":")[0] for s in settings} <= {"pretrained", "random", "random-unit-gain"}
    quick = [s for s in read_grid(GRIDS / f"{name}.toml", quick=True) if not s.model.startswith("controlled")]
    assert all("pretrained" not in s.all_weights and s.data.startswith(("synthetic", "diabetes")) for s in quick)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_small_run_shows_what_it_measured(cli, tmp_path, monkeypatch, name):
    for constant in ("probing.RESAMPLES", "probing.NULL_TRIALS", "controlled.TEST_TASKS", "local_model.MAX_ROUNDS"):
        monkeypatch.setattr(f"tfmcert_suites.paper.{constant}", 2)
    monkeypatch.setattr("tfmcert_suites.paper.controlled.DESCRIBED_TASKS", 1)
    done = cli("reproduce", name, "--quick --out", tmp_path, ARGUMENTS.get(name, SMALL))
    assert done.code == 0, done.err
    records = [json.loads(path.read_text()) for path in (tmp_path / "records").iterdir()]

    def figure(name, setting=""):
        chosen = (r["result"]["figures"] for r in records if setting in r["model"] + r["dataset"])
        return fmean(figures[name] for figures in chosen if name in figures)

    claim, expected, bounds = CLAIMS[name]
    page = (tmp_path / "results.md").read_text().replace("\\", "")
    (shown,) = next(line for line in page.splitlines() if line.startswith(f"| {claim} |")).split("|")[2:-1]
    assert float(shown) == pytest.approx(expected(figure), rel=0.01)
    assert {key: figure(key) for key, (low, high) in bounds.items() if not low <= figure(key) <= high} == {}
    assert ("trained from scratch" if name.startswith("controlled") else "trained miniature") in done.out
    assert "Protocol: the quick form; models = " in done.out
    assert (tmp_path / f"{name}.png").exists() == name.startswith(("surrogates", "controlled"))


def presented(name, **changes):
    """The experiment's tables, had each setting given the paper's own figures."""
    findings = []
    for setting in read_grid(GRIDS / f"{name}.toml", changes=changes):
        if (key := (setting.model, setting.data)) in published().index:
            result = Result(verdict="joint", figures=published().loc[key].dropna().astype(float).to_dict())
            findings.append(Finding(setting, setting.weights, result))
    return list(find_experiment(name).present(Findings(findings)))


def test_the_papers_own_settings_give_its_own_summaries():
    each, by_model, in_all = presented("exact-hessian")
    assert each.rows[0][3] == "0.864 (0.864)"
    for row in by_model.rows:
        for ours, paper in (cell.strip(")").split(" (") for cell in row[2:6]):
            assert float(ours) == pytest.approx(float(paper), abs=0.0011)
    assert [ours for _, ours, _ in in_all.rows[:6]] == [paper for _, _, paper in in_all.rows[:6]]


@pytest.mark.parametrize(
    ("changes", "cited"),
    [
        ({"seed": 3, "device": "cuda"}, [True, True, True]),
        ({"models": ["tabfm"]}, [True, True, False]),
        ({"datasets": ["pol"]}, [True, False, False]),
        ({"rows": 128}, [False] * 3),
        ({"weights": "miniature"}, [False] * 3),
    ],
)
def test_the_paper_is_cited_only_beside_its_like(changes, cited):
    assert ["paper" in s.header or "(" in "".join(s.rows[0]) for s in presented("exact-hessian", **changes)] == cited


def test_the_pretrained_suite_seldom_fails_a_model_like_the_papers():
    limits = margins.thresholds()
    for setting in read_grid(GRIDS.parents[1] / "grids" / "pretrained.toml"):
        assert setting.thresholds.model_dump(include=set(limits)) == limits.loc[setting.model, setting.data].to_dict()
    # This takes the shares as normal on their own scale, and not on the one that the margins were derived on.
    paper = published().astype(float)
    deviation = (paper["x_sep_share_high"] - paper["x_sep_share_low"]) / margins.RANGE_OF_THREE
    functions = pd.Series(0.067 * (paper.index.get_level_values("table") == "synthetic_mi"), paper.index)
    spread = np.sqrt(2 * (deviation**2 / 3 + functions**2)).to_numpy()
    runs = np.random.default_rng(0).normal(paper["x_sep_share"], spread, (20_000, len(paper)))
    assert (runs < limits["min_x_sep_share"].to_numpy()).any(1).mean() < 0.02
    assert limits["min_x_sep_share"].min() > 0.034  # The paper's random copies must still fail.


def test_it_resumes_and_can_be_gated(cli, tmp_path):
    command = "reproduce first-order --weights miniature --model tabdpt-v1.2 --data synthetic_mi --set contexts=1"
    first, second = (cli(command, "--set rows=16 --out", tmp_path) for _ in range(2))
    assert "shown only with its own weights" in first.out
    assert "0 measured, 1 unchanged" in second.out
    assert cli("gate", tmp_path).code == 0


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
