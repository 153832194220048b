import sys
from pathlib import Path

import pytest
import torch

import tfmcert
from tfmcert.assertions import Assertions
from tfmcert.grid.reading import read_grid
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import Measurement
from tfmcert.measure.record import Result

RECIPES = Path(__file__).parents[2] / "docs" / "recipe"


@pytest.fixture
def added(tmp_path):
    """The manual's example, installed by entry point. Calling the fixture removes it again."""
    (info := tmp_path / "site" / "spread-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: spread\nVersion: 1")
    (info / "entry_points.txt").write_text("[tfmcert.measurements]\nspread = spread_measurement")
    before = sys.path[:]

    def remove():
        sys.path[:] = before
        catalogue.cache_clear()

    sys.path += [str(info.parent), str(RECIPES)]
    catalogue.cache_clear()
    yield remove
    remove()


def test_one_file_adds_a_figure_that_is_gated_and_shown(added, cli, grid, tmp_path):
    out = tmp_path / "out"
    cli("run", grid("thresholds.at_most.top_influence = 0.999", top_rows=24, contexts=1), "--out", out)
    failed = cli("gate --json", out).json["settings"][0]["checks"][-1]
    assert (failed["key"], failed["value"], failed["measurement"]) == ("thresholds.at_most.top_influence", 1, "spread")
    cli("run", grid("thresholds.at_most.top_influence = 0.999", contexts=1), "--out", out)
    assert cli("gate", out).code == cli("report", out).code == 0
    page = (out / "report.html").read_text()
    assert "<td>influence of the top rows</td>" in page
    assert "spread_measurement source" in page
    added()
    assert cli("report", out).code == 0
    assert "<td>top_influence</td>" in (out / "report.html").read_text()


def test_a_figure_must_be_declared():
    with pytest.raises(tfmcert.TfmcertError, match="does not declare"):
        Result().adding({"surprise": 1.0}, Measurement(name="m", meaning="", run=dict))


def test_a_threshold_asks_for_its_measurement(grid):
    (setting,) = read_grid(grid("thresholds.at_least.probe_a_t_share = 0.1"))
    assert setting.wanted == {"probes"}


@pytest.mark.parametrize("option", [{"products": 16}, {"budget": 30}, {"draws": 20}, {"steps": 5}])
def test_an_option_that_nothing_reads_is_warned_of(grid, option):
    with pytest.warns(tfmcert.TfmcertWarning, match=f"{next(iter(option))} is ignored"):
        read_grid(grid(**option))


def test_an_option_that_one_setting_reads_is_not(grid):
    assert len(read_grid(grid('variants = [{ name = "a" }, { name = "b", method = "sketch" }]', products=16))) == 2


@pytest.mark.filterwarnings("default::tfmcert.TfmcertWarning")
def test_the_command_line_warns_only_of_what_was_typed(cli):
    command = "certify sklearn.linear_model:Ridge --data diabetes --method black-box --rows 16 --contexts 1"
    assert cli(command).err == ""
    assert cli(command, "--products 32 --weights miniature").err.count(" is ignored") == 2


def test_a_budget_means_the_same_everywhere(cli, task, tmp_path):
    from sklearn.linear_model import HuberRegressor

    from tfmcert.data.contexts import draw_context
    from tfmcert.data.sources import load_table

    context = draw_context(load_table("synthetic_mi"), 40, 4)
    direct = tfmcert.certify_estimator(HuberRegressor(), context.X.to_numpy(), context.y, context.X_query.to_numpy())
    command = (
        "certify sklearn.linear_model:HuberRegressor --data synthetic_mi --method black-box --rows 40 --contexts 1"
    )
    printed = cli(command, "--json").json
    assert (printed["fits"], printed["effect"]) == (direct.fits, pytest.approx(direct.effect, rel=1e-3))


def test_a_query_without_curvature_or_sensitivity_does_not_drift(tmp_path, y):
    y, weights = y.float(), torch.randn(2, len(y), generator=torch.Generator().manual_seed(1)) / 5

    def g(labels, order=slice(None)):
        z = (labels - labels[order].mean()) / labels[order].std(correction=0)
        return torch.stack([(weights[0] @ z).tanh(), 30 * weights[1] @ z, labels.mean() + z[order].mean()])

    Assertions(tmp_path / "b", update=True).assert_matches_baseline(g, y)
    rounded_otherwise = lambda labels: g(labels, torch.arange(len(y)).flip(0))  # noqa: E731
    Assertions(tmp_path / "b", update=False).assert_matches_baseline(rounded_otherwise, y, method="sketch")
    with pytest.raises(AssertionError, match="drift in curvature"):
        Assertions(tmp_path / "b", update=False).assert_matches_baseline(lambda v: g(v) + 0.01 * (v[0] - y[0]) ** 2, y)
