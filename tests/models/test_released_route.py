"""The route of a real release, with the miniatures under the released presets standing in for the checkpoints."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tfmcert.models.model import Model
from tfmcert.models.weights import RELEASED_PRESETS, resolve

SNAPSHOT = "snapshots/" + "a" * 40
CACHED = {
    "tabicl-v2": f"hub/models--jingang--TabICL/{SNAPSHOT}/tabicl-regressor-v2-20260212.ckpt",
    "tabpfn-v3": "tabpfn/tabpfn-v3-regressor-v3_default.ckpt",
    "tabpfn-v2.6": "tabpfn/tabpfn-v2.6-regressor-v2.6_default.ckpt",
    "tabfm": f"hub/models--google--tabfm-1.0.0-pytorch/{SNAPSHOT}/regression",
    "tabdpt-v1.2": f"hub/models--Layer6--TabDPT/{SNAPSHOT}/tabdpt1_2.safetensors",
}
WITHOUT_AVX_512 = dict(
    ATEN_CPU_CAPABILITY="avx2",
    MKL_ENABLE_INSTRUCTIONS="AVX2",
    ONEDNN_MAX_CPU_ISA="AVX2",
    OPENBLAS_CORETYPE="Haswell",
    NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
)
GRID = f"""
models = {json.dumps(list(CACHED))}
weights = "pretrained"
datasets = {{ data = "table.csv", target = "y" }}
rows = 16
contexts = 1
queries = 1
variants = [
  {{ name = "member" }},
  {{ name = "ensemble", models = ["tabpfn-v3", "tabpfn-v2.6"], method = "none", measurements = ["distribution"], \
estimator = {{ n_estimators = 2, inference_precision = "float32" }} }},
]
"""


def fill_caches(folder):
    for name, place in CACHED.items():
        checkpoint = resolve(name, RELEASED_PRESETS)
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if checkpoint.path.is_dir() else shutil.copy)(checkpoint.path, folder / place)
    for repository in (folder / "hub").iterdir():
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)


def test_pretrained_weights_from_a_filled_cache_pass_on_another_processor(cli, tmp_path, monkeypatch):
    fill_caches(tmp_path)
    table = np.random.default_rng(0).normal(size=(48, 5))
    np.savetxt(tmp_path / "table.csv", table, delimiter=",", header="a,b,c,d,y", comments="")
    (grid := tmp_path / "grid.toml").write_text(GRID)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("tabpfn.settings.settings.tabpfn.model_cache_dir", tmp_path / "tabpfn")
    assert cli("run", grid, "--out", tmp_path / "here").code == 0

    caches = dict(HF_HUB_CACHE=str(tmp_path / "hub"), TABPFN_MODEL_CACHE_DIR=str(tmp_path / "tabpfn"))
    command = [sys.executable, "-m", "tfmcert", "run", grid, "--out", tmp_path / "there"]
    subprocess.run(command, env=os.environ | caches | WITHOUT_AVX_512, check=True)
    gated = cli("gate --json", tmp_path / "there", "--baseline", tmp_path / "here")
    assert (gated.code, len(gated.json["settings"])) == (0, 7), gated.out


@pytest.mark.parametrize(
    ("name", "weights", "config", "adjusted"),
    [
        ("tabpfn-v3", "miniature", {}, [False, False]),
        ("tabpfn-v3", RELEASED_PRESETS, {}, [True, True]),
        ("tabpfn-v3", RELEASED_PRESETS, {"FINGERPRINT_FEATURE": True}, [False, False]),
        ("tabpfn-v2.6", RELEASED_PRESETS, {}, [False, True]),
    ],
)
def test_the_row_fingerprint_is_off_only_where_it_is_reported(name, weights, config, adjusted, task):
    model = Model(name, weights, options={"inference_config": config})
    assert ["row fingerprint" in model.adjustments_of(default=default) for default in (False, True)] == adjusted
    own, *ours = (
        estimator.fit(*task[:2]).inference_config_.FINGERPRINT_FEATURE
        for estimator in (model.public_estimator(), model.estimator(default=False), model.estimator(default=True))
    )
    assert own == (weights == RELEASED_PRESETS)
    assert [fingerprint != own for fingerprint in ours] == adjusted
