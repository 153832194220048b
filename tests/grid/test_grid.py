from pathlib import Path

import pytest

import tfmcert
import tfmcert_suites
from tfmcert.cli.options import grid_changes
from tfmcert.grid.reading import read_grid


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
        ("[thresholds]\nseed = 1", {}, "goes above the first"),
        ("[thresholds]\nmax_nmse = 0,5", {}, "line 8.*decimals as in 0.3"),
        ("method = \u201csketch\u201d", {}, "straight quotes"),
        ("seed = " + "[" * 5000, {}, "nested too deeply"),
        ("copies = 10_000", dict(weights="random"), "limit is 10000"),
        ("min_x_sep_share = 0.1", {}, r"goes under \[thresholds\]"),
        ("attention = true", {}, "goes in the list `measurements`"),
        ("thresholds.min_effect = 0.1", {}, "exact does not measure what min_effect bounds"),
        ("thresholds.min_x_sep_share = 0.1", dict(method="black-box"), "does not measure what min_x_sep_share"),
        ("", dict(engine="columns", measurements=["sources"]), "needs the one-pass engine"),
        ("ROWS = 3", {}, "given twice"),
        ("rows = = 3", {}, "line 7"),
        ("", dict(models=["tabicl"]), "did you mean 'tabicl-v2'"),
        ("", dict(models=[]), "models"),
        ("", dict(datasets=["pol", "POL"]), "listed twice"),
        ("", dict(datasets=["diabetis"]), "did you mean 'diabetes'"),
        ("", dict(rows="many"), "rows: .*integer"),
        ("", dict(method="sketch", measurements=["sources"]), "sources needs the method exact"),
        ("", dict(models=["::error::x"]), "write it as package.module:Name"),
        ("thresholds.at_least.x_sep_shar = 1", {}, "did you mean 'x_sep_share'"),
        ("thresholds.at_most.effect = 1", {}, "exact does not measure what at_most.effect bounds"),
        ("", dict(measurements=["probe"]), "did you mean 'probes'"),
        ("probes = 1", {}, "probes: .*greater than or equal to 4"),
        ("", dict(task="classification"), "classification needs the method black-box"),
        ("", dict(method="none"), "list `measurements`"),
        ("", dict(contexts=1000, datasets=list(range(1, 12))), "limit is 10000"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(grid, extra, changes, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        read_grid(grid(extra, **changes))


def test_keywords_in_any_spelling(grid):
    clean = read_grid(grid("thresholds.verdict = 'joint'", method="sketch", measurements=["first-order"]))
    assert (
        read_grid(grid("Thresholds.Verdict = 'JOINT'", method="Sketch", measurements="First_Order", rows="24")) == clean
    )


def test_reading_a_grid_imports_nothing_that_it_names(grid):
    assert read_grid(grid(models=["no_such_module:Model"], method="black-box"))[0].model == "no_such_module:Model"


@pytest.mark.parametrize("name", ["quick", "miniatures", "pretrained"])
def test_the_shipped_grids_cover_the_papers_settings(name):
    settings = read_grid(Path(tfmcert_suites.__file__).parent / "grids" / f"{name}.toml")
    assert len(settings) == 20
    # The pretrained margins are derived from the paper's spread, and must still exclude its random copies.
    least = 0.034 if name == "pretrained" else 0.1
    assert all(s.thresholds.verdict == "joint" and s.thresholds.min_x_sep_share >= least for s in settings)


VARIANTS = """
copies = 2
variants = [
  { name = "trained" },
  { name = "copies", weights = "untrained", rows = 16, datasets = ["pol", "kin8nm"], match_entropy = "miniature" },
]
overrides = [{ dataset = "pol", thresholds.at_least.ls = 0.5 }, { thresholds.at_least.nmse = 1 }]
quick = { contexts = 1, variants = [], overrides = [] }
"""


def test_variants_and_copies(grid):
    settings = read_grid(grid(VARIANTS))
    assert [(s.dataset, s.weights, s.rows) for s in settings] == [
        ("diabetes [trained]", "miniature", 24),
        ("pol [copies, copy 0]", "untrained:0", 16),
        ("kin8nm [copies, copy 0]", "untrained:0", 16),
        ("pol [copies, copy 1]", "untrained:1", 16),
        ("kin8nm [copies, copy 1]", "untrained:1", 16),
    ]
    assert settings[1].thresholds.at_least == {"ls": 0.5, "nmse": 1}


def test_changes_reach_the_variants_but_leave_their_own_weights(grid):
    changes = {"weights": "pretrained", "Rows": 32, "datasets": ["abalone"], "copies": 1}
    assert [(s.label, s.all_weights, s.rows) for s in read_grid(grid(VARIANTS), changes=changes)] == [
        ("abalone", ["pretrained"], 32),
        ("abalone", ["untrained:0", "pretrained"], 32),
    ]


def test_the_quick_form(grid):
    with pytest.warns(tfmcert.TfmcertWarning, match="copies is ignored"):
        (setting,) = read_grid(grid(VARIANTS), quick=True)
    assert (setting.dataset, setting.contexts) == ("diabetes", 1)
    with pytest.raises(tfmcert.InputError, match=r"no \[quick\] table"):
        read_grid(grid(), quick=True)
    with pytest.raises(tfmcert.InputError, match="quick: unknown key 'row'"):
        read_grid(grid("quick.row = 8"))


@pytest.mark.parametrize(
    ("chosen", "narrow"),
    [(["tabfm", "TabICL-v2"], ["tabfm"]), (["tabicl-v2", "tabpfn-v2"], ["tabpfn-v2"]), (["tabicl-v2"], ["tabicl-v2"])],
)
def test_a_variant_keeps_its_scope_among_chosen_models(grid, chosen, narrow):
    variants = 'variants = [{ name = "all" }, { name = "some", models = ["tabfm"] }]'
    settings = read_grid(grid(variants, models=["tabicl-v2", "tabfm"]), changes={"models": chosen})
    assert [setting.model for setting in settings if setting.variant == "some"] == narrow
    assert sum(setting.variant == "all" for setting in settings) == len(chosen)


def test_changing_one_threshold_keeps_the_others(grid):
    path = grid(
        """
        thresholds = { max_nmse = 0.5, at_least.ls = 1 }
        drift.curvature = 0.5
        quick.Thresholds.min-a-t-share = 0.4
        variants = [{ name = "v", thresholds = { verdict = "joint", min_x_sep_share = 0.9 } }]
        [overrides]
        drift.share = 0.2
        """
    )
    changes = grid_changes(["thresholds.min_x_sep_share=0.1", "thresholds.at_least.nmse=2", "drift.nmse=0.3"], None)
    (setting,) = read_grid(path, quick=True, changes=changes)
    assert setting.thresholds.model_dump(exclude_defaults=True) == dict(
        verdict="joint", max_nmse=0.5, min_a_t_share=0.4, min_x_sep_share=0.1, at_least={"ls": 1, "nmse": 2}
    )
    assert setting.drift.model_dump(exclude_defaults=True) == dict(curvature=0.5, share=0.2, nmse=0.3)


def test_weights_that_nothing_would_run_on_are_refused(grid):
    with pytest.raises(tfmcert.InputError, match="nothing would run on pretrained"):
        read_grid(grid('variants = [{ name = "u", weights = "untrained" }]'), changes={"weights": "pretrained"})


TWO_VARIANTS = 'variants = [{ name = "a" }, { name = "b", models = ["tabfm"], datasets = ["pol"] }]\n'


@pytest.mark.parametrize(
    ("extra", "changes", "cause"),
    [
        (TWO_VARIANTS + 'overrides = { model = "tabfm", dataset = "diabetes" }', {}, "reaches no setting"),
        ('overrides = { dataset = "diabetse" }', {"datasets": ["diabetes"]}, "did you mean 'diabetes'"),
        ('overrides = { model = "tabdtp-v1.2" }', {"models": ["tabfm"]}, "unknown model in an override"),
    ],
)
def test_an_override_that_reaches_nothing_is_refused(grid, extra, changes, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        read_grid(grid(extra), changes=changes)


def test_an_override_lands_on_the_name_that_it_spells(tmp_path):
    tables = '[{ data = "diabetes", name = "Sales" }, { data = "pol", name = "sales" }]'
    text = f'models = "tabfm"\ndatasets = {tables}\noverrides = {{ dataset = "%s", rows = 9 }}'
    (path := tmp_path / "grid.toml").write_text(text % "sales")
    assert [setting.rows for setting in read_grid(path)] == [256, 9]
    path.write_text(text % "SALES")
    with pytest.raises(tfmcert.InputError, match="spell it exactly"):
        read_grid(path)


def test_setting_a_swept_option_warns(grid):
    with pytest.warns(tfmcert.TfmcertWarning, match="set sweep.b instead"):
        read_grid(grid("sweep = { b = [1, 2] }"), changes={"estimator": {"a": 1, "b": 3}})


def test_a_sweep_crosses_the_estimators_options(grid):
    settings = read_grid(grid('estimator.a = 1\nsweep = { b = [1, 2], c = ["x", { d = [true] }] }'))
    assert [setting.estimator for setting in settings[1::2]] == [{"a": 1, "b": b, "c": {"d": [True]}} for b in (1, 2)]
    assert settings[0].dataset == "diabetes [b=1, c=x]"


@pytest.mark.parametrize("weights", ["run", "run/*.ckpt", ["run/step-9.ckpt", "run/step-1?.ckpt", "run/step-100.ckpt"]])
def test_a_series_of_checkpoints_is_in_natural_order(grid, tmp_path, weights):
    (tmp_path / "run").mkdir()
    for name in ("step-100.ckpt", "step-9.ckpt", "step-10.ckpt", "log.txt"):
        (tmp_path / "run" / name).touch()
    settings = read_grid(grid(weights=weights))
    assert [setting.step for setting in settings] == ["step-9.ckpt", "step-10.ckpt", "step-100.ckpt"]
    assert settings[0].weights == str(tmp_path / "run" / "step-9.ckpt")


def test_a_checkpoint_that_is_a_folder_is_no_series(grid):
    from tfmcert.models.weights import MINIATURES

    (setting,) = read_grid(grid(models=["tabfm"], weights=str(MINIATURES / "tabfm")))
    assert setting.dataset == "diabetes"
    with pytest.raises(tfmcert.InputError, match="no checkpoint matches"):
        read_grid(grid(weights="none/*.ckpt"))
