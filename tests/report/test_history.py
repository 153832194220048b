import shutil

import pytest

from tfmcert.models.weights import resolve
from tfmcert.report.history import LEAST_TIMED_STEP, History, steps, without_shared_ending
from tfmcert.store.folder import read_run

NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 1, 1, 2, 2], [3]),
        ([1, 2, 2, 2, 1, 1], [1, 4]),
        ([1, 2, 3, 4, 5], []),
        ([1, 1.000001, 1, 1], []),
        ([1, 1, NAN, 2, 2], [3]),
        ([1, 2], [1]),
        ([5e-16, 7e-16], []),
        ([1], []),
    ],
)
def test_a_step_is_a_change_that_stands_out(values, expected):
    assert steps(values) == expected


def test_timings_must_move_further():
    assert [steps([1, 1, late], LEAST_TIMED_STEP) for late in (1.2, 2)] == [[], [2]]


def test_ticks_lose_the_ending_of_a_file_and_not_that_of_a_version():
    assert without_shared_ending(["step-150-a.ckpt", "step-450-a.ckpt"]) == ["step-150", "step-450"]
    assert without_shared_ending(["v2.0.0", "v2.1.0"]) == ["v2.0.0", "v2.1.0"]


def test_a_folder_of_checkpoints_makes_a_curve(cli, grid, tmp_path):
    (folder := tmp_path / "steps").mkdir()
    untrained = resolve("tabdpt-v1.2", "untrained")
    for step, checkpoint in ((900, untrained), (1000, resolve("tabdpt-v1.2", "miniature"))):
        shutil.copy(checkpoint.path, folder / f"step-{step}.safetensors")
    assert cli("run", grid(weights="steps", contexts=1, rows=12), "--out", tmp_path / "out").code == 0
    history = History.of({"out": (run := read_run(tmp_path / "out"))})
    assert history.points == ["step-900.safetensors", "step-1000.safetensors"]
    (curve,) = history.curves["nmse"].values()
    assert list(curve.values()) == [part.records[0].result.figures["nmse"] for part in run]
    assert {"x_sep_share", "record.seconds", "record.peak_memory"} <= history.curves.keys()
    cli("report", tmp_path / "out")
    assert '<img alt="held-out NMSE" src="data:image/svg' in (tmp_path / "out" / "report.html").read_text()


def test_several_runs_make_a_history_that_says_where_the_gate_fails(cli, grid, tmp_path):
    folders = [tmp_path / name for name in ("a", "b$<i>$", "c")]
    for folder, alpha in zip(folders, (1, 1, 500), strict=True):
        path = grid(
            f"estimator.alpha = {alpha}", models=["sklearn.linear_model:Ridge"], method="black-box", weights=None
        )
        cli("run", path, "--out", folder)
    assert cli("report", *folders).code == 0
    page = (folders[-1] / "report.html").read_text()
    assert "FAILED at c." in page
    assert "parameter alpha: 1 -&gt; 500" in page
    assert "<i>" not in page
    assert cli("report", folders[0], folders[0]).code == 2
