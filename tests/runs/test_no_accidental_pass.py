"""However a run goes wrong, its folder does not pass for it, and its finished work is kept."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from tfmcert.store import files

RIDGE = "sklearn.linear_model:Ridge"


@pytest.fixture
def ridge(grid):
    return lambda extra="", **changes: grid(extra, **dict(models=[RIDGE], method="black-box", weights=None) | changes)


@pytest.fixture
def passing(cli, ridge, tmp_path):
    out = tmp_path / "out"
    assert cli("run", ridge(), "--out", out).code == cli("gate", out).code == 0
    return out


@pytest.mark.parametrize(
    ("extra", "flags"),
    [("rowz = 3", ""), ("", "--memory 6"), ("", "--workers 0"), ("", "--no-such-flag"), ("", "--set rows")],
)
def test_a_refused_run_takes_back_the_last_ones_pass(cli, ridge, passing, extra, flags):
    before = {path: path.read_bytes() for path in passing.glob("records/*")}
    assert cli("run", ridge(extra), "--out", passing, flags).code == 2
    gated = cli("gate", passing)
    assert (gated.code, "was refused" in gated.out) == (3, True)
    assert {path: path.read_bytes() for path in passing.glob("records/*")} == before
    cli("run", ridge(), "--out", passing)
    assert cli("gate", passing).code == 0


def test_asking_for_help_takes_nothing_back(cli, passing):
    assert cli("run --help --out", passing).code == cli("gate", passing).code == 0


@pytest.mark.parametrize("writes", range(4), ids=["the manifest", "a record", "the last record", "the seal"])
def test_a_disk_that_fills_at_any_write(cli, ridge, passing, monkeypatch, writes):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert (cli("run", ridge(), "--out", passing).code, cli("gate", passing).code) == (3, 3)
    assert len(list(passing.glob("records/*.json"))) == 2
    assert not list(passing.rglob("*.partial"))


def test_a_run_that_is_terminated_while_it_writes(cli, ridge, passing, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert (cli("run", ridge(), "--out", passing).code, cli("gate", passing).code) == (130, 3)
    assert not list(passing.rglob("*.partial"))


def test_what_a_killed_run_half_wrote_is_cleared_away(cli, ridge, passing):
    (litter := passing / "records" / ".a.json.1.partial").write_text("{")
    cli("run", ridge(), "--out", passing)
    assert not litter.exists()


def test_the_manifest_is_written_twice_however_long_the_run(cli, ridge, tmp_path, monkeypatch):
    written, write = [], files.write
    monkeypatch.setattr(files, "write", lambda path, document: written.append(path.name) or write(path, document))
    cli("run", ridge(contexts=5), "--out", tmp_path / "out")
    assert (written.count("run.json"), len(written)) == (2, 7)


@pytest.mark.parametrize("body", ["raise RuntimeError('no licence')", "raise SystemExit(0)"])
def test_a_factory_that_fails_fails_alone(cli, ridge, tmp_path, monkeypatch, body):
    (tmp_path / "doomed.py").write_text(f"def make(): {body}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "doomed", raising=False)
    done = cli("run", ridge(models=["doomed:make", RIDGE], contexts=1), "--out", tmp_path / "out")
    assert (done.code, "1 measured, 0 unchanged, 0 undecided, 1 failed" in done.out) == (2, True)


@pytest.mark.parametrize("name", ["x\\nPassed: 1 setting.\\n::error::boom", "x\\r::error::", "##[error]x\\u2028::a::"])
def test_no_name_starts_a_line_or_a_command(cli, ridge, tmp_path, name):
    path = ridge("thresholds.max_nmse = 0", contexts=1)
    path.write_text(path.read_text().replace('["diabetes"]', f'[{{ data = "diabetes", name = "{name}" }}]'))
    ran, gated, as_json = cli("run", path, "--out", tmp_path), cli("gate", tmp_path), cli("gate --json", tmp_path)
    for line in (ran.err + gated.out + as_json.out).splitlines():
        assert not line.lstrip().startswith("Passed"), line
        assert "##[" not in line
    assert not any(line.lstrip().startswith("::") for line in (ran.err + gated.out).splitlines())


@pytest.mark.parametrize("where", ["--data ~nouser/x.csv", "--data diabetes --weights ~nouser/x"])
def test_the_home_of_nobody_is_only_a_missing_file(cli, where):
    assert cli("certify tabicl-v2", where).code == 2


def test_a_unit_that_kills_its_worker_fails_alone_and_ctrl_c_is_quiet(ridge, tmp_path):
    (tmp_path / "poison.py").write_text(
        "import os, time\nfrom sklearn.linear_model import Ridge\n"
        "class Die(Ridge):\n    def fit(self, X, y): os._exit(1)\n"
        "class Hang(Ridge):\n    def fit(self, X, y): os.write(2, b'hanging\\n'); time.sleep(600)\n"
    )
    path = ridge(models=["poison:Die", RIDGE, "poison:Hang"], contexts=1)
    command = [sys.executable, "-m", "tfmcert", "run", path, "--out", "out", "--workers", "1"]
    own_terminal = dict(start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **own_terminal) as process:
        log = ""
        while "hanging" not in log:
            log += (line := process.stderr.readline())
            assert line, log
        os.killpg(process.pid, signal.SIGINT)
        log += process.stderr.read()
    assert "poison:Die on diabetes, context 0: failed: its worker died" in log
    assert f"{RIDGE} on diabetes, context 0: none-found" in log
    assert (process.returncode, "Traceback" in log) == (130, False), log
