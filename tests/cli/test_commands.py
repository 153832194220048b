import io
import json
import subprocess
import sys

import pytest

from tfmcert.cli import main
from tfmcert.cli.options import estimator_options, grid_changes
from tfmcert.cli.terminal import print_json
from tfmcert.data.sources import load_table
from tfmcert.errors import InputError

SMALL = "--data diabetes --weights miniature --rows 40 --contexts 2 --queries 2"


@pytest.mark.parametrize("method", ["exact", "sketch", "black-box --bumps --contexts 1 --rows 20"])
def test_json_is_one_object(cli, method):
    result = cli(f"certify tabdpt-v1.2 {SMALL} --json --method {method}")
    found = result.json
    assert (result.code, found["verdict"], found["weights"]["kind"]) == (0, "joint", "miniature")
    assert 0 < found["nmse"] < 2
    if method.startswith("black-box"):
        assert (found["x_sep_share"], found["a_t_share"]) == (None, None)
        assert found["fits"] <= 40
        assert found["bumps_complete_over_single"] > 0
        assert len(found["contexts"][0]["result"]["details"]["witness"]["labels"]) == 4
    else:
        assert 0 < found["x_sep_share"] < found["a_t_share"] <= 1


def test_the_table_names_the_weights_and_says_what_is_proved(cli):
    out = cli(f"certify tabicl-v2 {SMALL} --contexts 1 --beside untrained --sources --attention").out
    for expected in (
        "trained miniature",
        "random copy",
        "X_sep share",
        "attention drop",
        "icl_predictor",
        "does not show",
    ):
        assert expected in out


def test_a_users_file_and_an_imported_classifier(cli, tmp_path):
    table = load_table("diabetes")
    frame = table.features.assign(Risk=["high" if label > 140 else "low" for label in table.labels])
    frame.iloc[::7, 0] = None
    frame.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    result = cli(
        "certify tabdpt-v1.2 --weights miniature --rows 20 --contexts 1 --target BMI --data", tmp_path / "t.tsv"
    )
    assert (result.code, "joint" in result.out) == (0, True)
    assert "not numeric" in cli("certify tabicl-v2 --data", tmp_path / "t.tsv").err
    frame.iloc[:, 1:].to_parquet(tmp_path / "t.parquet")
    found = cli("certify sklearn.naive_bayes:GaussianNB --method black-box --json --data", tmp_path / "t.parquet").json
    assert (found["verdict"], found["nmse"]) == ("joint", None)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("tabicl-v3 --data diabetes", 2, "did you mean 'tabicl-v2'"),
        ("tabicl-v2 --data diabetes --target bmj", 2, "did you mean 'bmi'"),
        ("tabicl-v2 --data absent.csv", 2, "no such file"),
        ("tabicl-v2 --data diabetes --rows 440", 2, "too few rows"),
        ("tabicl-v2 --data diabetes --rows 3", 2, "rows"),
        ("tabicl-v2 --data diabetes --method fast", 2, "method"),
        ("tabicl-v2 --data diabetes --weights minature", 2, "no checkpoint at"),
        ("tabicl-v2 --data diabetes --weights random:x", 2, "seed"),
        ("tabicl-v2 --data diabetes --device gpu", 2, "unknown device"),
        ("tabicl-v2 --data diabetes --memory 6", 2, "with its unit"),
        ("sklearn.linear_model:Rige --data diabetes --method black-box", 2, "cannot import"),
        ("tabicl-v2 --data diabetes --device cuda:63", 3, "not available"),
        ("tabicl-v2 --data diabetes", 3, "could not download"),
        ("tabicl-v2 --data diabetes --weights miniature --memory 5MiB", 3, "needs about"),
    ],
)
def test_errors_take_one_line(cli, arguments, code, cause):
    result = cli(f"certify --json {arguments}")
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1)
    assert cause in result.err


def test_undecided_exits_3(cli):
    result = cli("certify sklearn.isotonic:IsotonicRegression --data diabetes --method black-box --json")
    assert (result.code, result.json["verdict"]) == (3, "undecided")


def test_validate(cli, monkeypatch):
    command = "validate tabdpt-v1.2 --weights miniature --rows 20 --queries 1"
    assert cli(command, "--json").json["passed"]
    monkeypatch.setattr("tfmcert.certification.validation.MAX_ERROR", 1e-9)
    assert cli(command).code == 1


def test_calibrate_shows_the_pattern_of_table_3(cli):
    affine, separable, coupled, *float32 = cli("calibrate --json").json["controls"]
    assert min(affine["delta_perm"], affine["tangent_norm"], separable["a_t"], separable["ls"], coupled["x_sep"]) > 0.1
    assert max(affine["a_t"], affine["x_sep"], affine["ls"], affine["delta_perm_perp"], separable["x_sep"]) < 1e-12
    assert 1e-9 < float32[1]["x_sep"] < float32[1]["floor"] < 1e-3
    assert cli("calibrate --rows 16").code == 0


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tfmcert", "certify", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--weights" in result.stdout
    assert "torch" not in result.stderr


def test_an_options_value_is_written_as_in_toml_or_python_or_as_plain_text():
    typed = ["a=4", "b=False", "c=true", "d=None", "e=(1, 'x')", "f=dir/v1.ckpt", "g.h='4'", "g.i={ j = 1e-3 }", "a=5"]
    expected = dict(a=5, b=False, c=True, d=None, e=[1, "x"], f="dir/v1.ckpt", g={"h": "4", "i": {"j": 0.001}})
    assert estimator_options(typed) == expected
    assert grid_changes([f"estimator.{one}" for one in typed], None) == {"estimator": expected}
    for wrong in "a", "a=", "=1", "a=[1", "a b=1":
        with pytest.raises(InputError, match="--option takes KEY=VALUE"):
            estimator_options([wrong])


def test_certify_hands_options_to_the_estimator(cli):
    command = "certify sklearn.linear_model:Ridge --data diabetes --method black-box --rows 40 --contexts 1 --json"
    assert cli(command).json["nmse"] < 0.9 < cli(command, "--option alpha=1e12").json["nmse"]


def test_help_lists_the_everyday_commands_before_the_research_ones(cli):
    everyday, _, research = cli("--help").out.partition("Research commands")
    assert all(f"  {name} " in everyday for name in ("check", "compare", "bisect", "init"))
    assert all(f"  {name} " in research for name in ("certify", "gain", "reproduce"))


def test_output_survives_an_encoding_that_lacks_its_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["calibrate", "--rows", "16"])
    assert b"\\u0394" in written.getvalue()
    start = written.tell()
    print_json({"name": "Δ 🙂"})
    assert json.loads(written.getvalue()[start:]) == {"name": "Δ 🙂"}
