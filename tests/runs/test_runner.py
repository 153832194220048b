import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pytest

import tfmcert
from tfmcert.data.sources import load_table
from tfmcert.grid.reading import read_grid
from tfmcert.measure.pipeline import Bench, context_for
from tfmcert.models.weights import resolve
from tfmcert.runs import local, runner
from tfmcert.runs.cluster import paths_of
from tfmcert.store.folder import read_run


def records(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted((folder / "records").glob("*.json"))}


def without_timing(folder):
    return {
        name: {**record, "seconds": 0, "made": None, "peak_memory": None} for name, record in records(folder).items()
    }


def test_a_record_holds_its_provenance_and_its_hessians(cli, grid, tmp_path):
    path = grid("save_hessians = true", contexts=1, measurements=["attention", "sources", "validation", "first-order"])
    assert cli("run", path, "--out", tmp_path / "out").code == 0
    (record,) = records(tmp_path / "out").values()
    assert record["format"] == 2
    assert record["inputs"]["weights"]["sha256"] == resolve("tabdpt-v1.2", "miniature").sha256
    assert {"tabdpt", "torch", "tfmcert"} <= record["inputs"]["packages"].keys()
    result = record["result"]
    assert (result["engine"], result["precision"], result["figures"]["validation_passed"]) == ("one-pass", "float32", 1)
    assert {"attention_x_sep_drop", "ls", "nmse"} <= result["figures"].keys()
    assert sum(source["share"] for source in result["details"]["sources"]) == pytest.approx(1, abs=1e-3)
    (saved,) = (tmp_path / "out" / "hessians").iterdir()
    labels = context_for(load_table("diabetes"), read_grid(path)[0], 0).y
    assert tfmcert.certificates(np.load(saved), labels).x_sep.mean() == pytest.approx(
        result["figures"]["x_sep"], rel=1e-4
    )


def test_a_rerun_reuses_only_what_is_unchanged(cli, grid, tmp_path):
    def run(extra="", **changes):
        return cli(
            "run", grid(extra, weights="w.safetensors", datasets=["t.csv"], **changes), "--out", tmp_path / "out"
        ).out

    table = load_table("diabetes")
    table.features.assign(y=table.labels).to_csv(tmp_path / "t.csv", index=False)
    shutil.copy(resolve("tabdpt-v1.2", "miniature").path, tmp_path / "w.safetensors")
    assert "1 measured, 0 unchanged" in run(contexts=1)
    assert "1 measured, 1 unchanged" in run("thresholds.max_nmse = 2")
    next((tmp_path / "out" / "records").iterdir()).write_text('{"format": 1, "mod')
    assert "1 measured, 1 unchanged" in run()
    assert "1 measured, 0 unchanged" in run(contexts=1, seed=1)
    untrained = resolve("tabdpt-v1.2", "untrained")
    shutil.copy(untrained.path, tmp_path / "w.safetensors")
    assert "1 measured, 0 unchanged" in run(contexts=1, seed=1)
    table.features.assign(y=table.labels**2).to_csv(tmp_path / "t.csv", index=False)
    assert "1 measured, 0 unchanged" in run(contexts=1, seed=1)


def test_an_imported_estimator_is_never_taken_as_unchanged(cli, grid, tmp_path, monkeypatch):
    (tmp_path / "maker.py").write_text(
        "import os, pkgutil\ndef make(): return pkgutil.resolve_name('sklearn.linear_model:' + os.environ['KIND'])()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    path = grid("thresholds.verdict = 'joint'", models=["maker:make"], method="black-box", contexts=1, device="cuda")
    for kind, code in (("Lasso", 0), ("Ridge", 1)):
        monkeypatch.setenv("KIND", kind)
        assert cli("run", path, "--out", tmp_path / "out").code == 0
        assert cli("gate", tmp_path / "out").code == code


def test_a_failing_setting_is_recorded_and_the_rest_go_on(cli, grid, tmp_path):
    path = grid(models=["tabpfn-v2", "tabdpt-v1.2"], datasets=["absent.csv", "diabetes"], contexts=1)
    result = cli("run", path, "--out", tmp_path / "out")
    assert (result.code, result.out.split(": ")[1]) == (2, "1 measured, 0 unchanged, 0 undecided, 3 failed\n")
    gated = cli("gate", tmp_path / "out")
    assert gated.code == 3
    assert "no such file" in gated.out
    assert "has no miniature" in gated.out


def test_a_full_disk_loses_only_the_unit_in_progress(cli, grid, tmp_path, monkeypatch):
    out = tmp_path / "out"

    def full_at_the_second_record(descriptor):
        if len(list(out.glob("records/*"))) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_at_the_second_record)
        result = cli("run", grid(), "--out", out)
    assert (result.code, len(list(out.glob("records/*")))) == (3, 1)
    assert "No space left" in result.err
    assert "context 1 has not been run" in cli("gate", out).out
    assert "1 measured, 1 unchanged" in cli("run", grid(), "--out", out).out


def test_an_interrupted_rerun_does_not_vouch_for_stale_records(cli, grid, tmp_path, monkeypatch):
    cli("run", grid(), "--out", tmp_path / "out")
    # Not a real SIGINT: a shell's background jobs ignore it.
    monkeypatch.setattr("tfmcert.runs.units.measure", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
    assert cli("run", grid(weights="untrained"), "--out", tmp_path / "out").code == 130
    assert cli("gate", tmp_path / "out").code == 3


def wait_for_a_record(folder, process):
    while not list(folder.glob("records/*.json")):
        assert process.poll() is None
        time.sleep(0.02)


def test_a_killed_run_resumes_and_two_runs_share_a_folder(grid, tmp_path):
    path, out = grid(contexts=6), tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "tfmcert", "run", path, "--out", out]) as other:
        wait_for_a_record(out, other)
        other.send_signal(signal.SIGSTOP)
        finished = len(records(out))
        tally = runner.run(read_grid(path), out, say=lambda line: "waiting" in line and other.kill())
    assert other.returncode == -signal.SIGKILL
    assert (tally.reused, tally.measured) == (finished, 6 - finished)
    assert all(read_run(out)[0].records)


def test_a_newer_format_is_refused_and_kept(cli, grid, tmp_path):
    cli("run", grid(contexts=1), "--out", tmp_path / "out")
    (path,) = (tmp_path / "out" / "records").iterdir()
    path.write_text(newer := path.read_text().replace('"format": 2', '"format": 3'))
    for result in (cli("gate", tmp_path / "out"), cli("run", grid(contexts=1), "--out", tmp_path / "out")):
        assert result.code == 2
        assert "has format 3" in result.err
    assert path.read_text() == newer


def test_a_cluster_with_a_worker_killed_gives_the_serial_records(cli, grid, tmp_path):
    from distributed import Client, LocalCluster

    checkpoint = shutil.copy(resolve("tabdpt-v1.2", "miniature").path, tmp_path / "w.safetensors")
    path, out, killed = grid(contexts=4, weights="w.safetensors"), tmp_path / "cluster", []
    cli("run", path, "--out", tmp_path / "serial")

    def sabotage():
        while not (busy := [worker for worker, tasks in client.processing().items() if tasks]):
            time.sleep(0.02)
        os.remove(checkpoint)  # noqa: PTH107 - the workers must be using their own copies
        killed.append(client.run(os.getpid)[busy[0]])
        os.kill(killed[0], signal.SIGKILL)

    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=0)
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        threading.Thread(target=sabotage, daemon=True).start()
        result = cli("run", path, "--out", out, "--scheduler", cluster.scheduler_address)
    assert (result.code, len(killed)) == (0, 1), result.err
    assert without_timing(out) == without_timing(tmp_path / "serial")


def test_a_result_that_is_lost_with_its_worker_is_not_waited_for():
    from tfmcert.runs import cluster

    client, future = mock.Mock(), mock.Mock()
    client.nthreads.side_effect, future.result.side_effect = [{"lost": 1}, {"other": 1}], TimeoutError
    assert cluster._collect(None, future, client, "lost") is None
    future.result.assert_called_once_with(timeout=2)


def test_an_estimator_that_changes_the_working_folder_moves_no_output(cli, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "wanderer.py").write_text(
        "import os\nfrom sklearn.linear_model import Ridge\n"
        f"def make(): return os.chdir({str(elsewhere)!r}) or Ridge()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("g.toml").write_text(
        "models = 'wanderer:make'\ndatasets = 'diabetes'\nrows = 20\ncontexts = 1\nmethod = 'black-box'"
    )
    for command in "init wanderer:make", "run g.toml --out run":
        assert cli(command).code == 0
        assert Path.cwd() == tmp_path
    assert len(list(tmp_path.glob("run/records/*.json"))) == 1
    assert not any(elsewhere.iterdir())


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(local.loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(local, "WORKER_BYTES", 2**20)


CONTRACTS_TOO = """
[[variants]]
name = "network"
[[variants]]
name = "contracts"
method = "none"
measurements = ["contracts"]
only_contracts = ["tables/plain"]
"""


def test_settings_side_by_side_give_the_serial_records(grid, tmp_path, two_cores, monkeypatch):
    settings = read_grid(grid(CONTRACTS_TOO, contexts=1))
    runner.run(settings, tmp_path / "serial", local.in_process)
    monkeypatch.delattr(local, "in_process")
    assert runner.run(settings, tmp_path / "both").measured == 2
    assert without_timing(tmp_path / "both") == without_timing(tmp_path / "serial")
    assert runner.run(settings, tmp_path / "both").reused == 2


def test_contracts_side_by_side_start_first_and_divide_the_cores(grid, tmp_path, two_cores, monkeypatch):
    def noting(unit, *rest):
        with (tmp_path / "started").open("a") as file:
            print(unit.setting.variant, joblib.cpu_count(), file=file)
        return attempt(unit, *rest)

    attempt, more = (
        local.attempt,
        CONTRACTS_TOO.partition('"network"')[2].replace('name = "contracts"', 'name = "more"'),
    )
    monkeypatch.setattr(local, "attempt", noting)
    runner.run(read_grid(grid(CONTRACTS_TOO + more, contexts=1)), tmp_path / "out")
    *first, last = (tmp_path / "started").read_text().splitlines()
    assert (sorted(first), last) == (["contracts 1", "more 1"], "network 1")


def test_a_setting_that_ends_its_process_fails_alone(grid, tmp_path, two_cores, monkeypatch):
    attempt = local.attempt
    monkeypatch.setattr(
        local, "attempt", lambda unit, *rest: os._exit(7) if unit.setting.variant == "network" else attempt(unit, *rest)
    )
    tally = runner.run(read_grid(grid(CONTRACTS_TOO, contexts=1)), tmp_path / "out")
    assert ([record.error for record in tally.failed], tally.measured) == (["its process exited with code 7"], 1)


def test_contracts_depend_on_the_whole_of_a_users_table(grid, tmp_path):
    """A column's name is in no context."""
    rows = "".join(f"\n{n % 7},{n * n % 11}.5" for n in range(200))
    (table := tmp_path / "own.csv").write_text("age,cost" + rows)
    network, contracts = settings = read_grid(grid(CONTRACTS_TOO, contexts=1, datasets=["own.csv"]))
    bench = Bench()
    context = context_for(bench.table(network), network, 0)
    before = [bench.inputs(setting, context) for setting in settings]
    table.write_text("years,cost" + rows)
    assert [bench.inputs(s, context) == then for s, then in zip(settings, before, strict=True)] == [True, False]
    assert (paths_of(network), paths_of(contracts)) == ({}, {"data": str(table)})
