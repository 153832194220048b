from pathlib import Path

import pytest

import tfmcert
import tfmcert_suites
from tfmcert.runs.grid import read_grid


def test_overrides_paths_and_spellings(tmp_path):
    (tmp_path / "grid.toml").write_text(
        """\ufeffModels = ["TabICL-v2", "tabfm"]
        datasets = [189, { data = "sales.csv", target = "price", name = "shop" }]
        weights = "checkpoints/new.ckpt"
        thresholds = { verdict = "joint", min-x-sep-share = 0.3 }

        [[overrides]]
        model = "tabfm"
        weights = "Miniature"
        rows = 64

        [[overrides]]
        model = "tabfm"
        dataset = "shop"
        thresholds.min_attention_drop = 0.5
        """
    )
    first, second, third, last = read_grid(tmp_path / "grid.toml")
    assert (first.name, first.rows, first.weights) == (
        "tabicl-v2 on kin8nm",
        256,
        str(tmp_path / "checkpoints/new.ckpt"),
    )
    assert (second.label, second.data, second.target) == ("shop", str(tmp_path / "sales.csv"), "price")
    assert (third.rows, third.weights, third.wanted) == (64, "miniature", set())
    assert (last.thresholds.min_x_sep_share, last.wanted) == (0.3, {"attention"})


@pytest.mark.parametrize(
    ("extra", "changes", "cause"),
    [
        ("querys = 2", {}, "unknown key 'querys'; the nearest valid one is 'queries'"),
        ("[thresholds]\nmin_xsep_share = 0.1", {}, "thresholds: .*nearest valid one is 'min_x_sep_share'"),
        ("[thresholds]\nmax_nmse = nan", {}, "max_nmse"),
        ("[thresholds]\nmin_x_sep_share = 30", {}, "less than or equal to 1"),
        ("[[overrides]]\nmodel = 'tabfm'", {}, "unknown model in an override"),
        ("ROWS = 3", {}, "given twice"),
        ("rows = = 3", {}, "line 7"),
        ("", dict(models=["tabicl"]), "did you mean 'tabicl-v2'"),
        ("", dict(models=[]), "models"),
        ("", dict(datasets=["pol", "POL"]), "listed twice"),
        ("", dict(datasets=["diabetis"]), "did you mean 'diabetes'"),
        ("", dict(rows="many"), "rows: .*integer"),
        ("", dict(method="sketch", measurements=["sources"]), "sources needs the method exact"),
        ("", dict(models=["os:abort"]), "needs the method black-box"),
        ("", dict(contexts=1000, datasets=list(range(1, 12))), "limit is 10000"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(grid, extra, changes, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        read_grid(grid(extra, **changes))


def test_reading_a_grid_imports_nothing_that_it_names(grid):
    assert read_grid(grid(models=["no_such_module:Model"], method="black-box"))[0].model == "no_such_module:Model"


@pytest.mark.parametrize("name", ["quick", "miniatures", "pretrained"])
def test_the_shipped_grids_cover_the_papers_settings(name):
    settings = read_grid(Path(tfmcert_suites.__file__).parent / "grids" / f"{name}.toml")
    assert len(settings) == 20
    assert all(s.thresholds.verdict == "joint" and s.thresholds.min_x_sep_share >= 0.1 for s in settings)
