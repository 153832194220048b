import io
import json
import os
import shutil
import urllib.error
import urllib.request
import webbrowser
from importlib import metadata

import pytest
import torch
from huggingface_hub import constants, file_download

import tfmcert
from tfmcert.errors import UnavailableError
from tfmcert.models import registry
from tfmcert.models.model import Model
from tfmcert.models.random_copy import random_copy
from tfmcert.models.weights import architecture_of, resolve

COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("tabicl-v2", 28_544_991),
        ("tabpfn-v3", 58_274_944),
        ("tabpfn-v2.6", 12_854_792),
        ("tabfm", 1_647_782_989),
        ("tabdpt-v1.2", 63_507_472),
        ("tabpfn-v2", 11_081_864),
        ("tabpfn-v2.5", 10_186_760),
        ("tabpfn-v3.5", 218_982_656),
    ],
)
def test_released_sizes(name, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in architecture_of(name).build("released").parameters()) == parameters


@pytest.mark.parametrize("name", registry.PAPER_MODELS)
def test_miniatures_are_small(name):
    path = resolve(name, "miniature").path
    assert 10**5 < sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) <= 1.5e6


def test_the_recipe_and_its_unit_gain_variant():
    recipe, unit = (
        random_copy(architecture_of("tabdpt-v1.2"), "miniature", 0, unit_gains=gains).transformer_encoder[0]
        for gains in (False, True)
    )
    assert float(recipe.q_norm.weight.detach().std()) == pytest.approx(0.02, rel=0.3)
    assert (unit.q_norm.weight == 1).all()
    assert (recipe.attn_norm.weight == 1).all()
    assert recipe.out_proj.weight.abs().min() > 0  # built as zeros


def test_a_seed_names_one_random_copy():
    first, again, other = (resolve("tabicl-v2", spec) for spec in ("untrained", "UNTRAINED:0", "untrained:1"))
    assert first.sha256 == again.sha256 != other.sha256
    assert other.kind == "random"


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("name", ["tabpfn-v3", "tabicl-v2"])
def test_pickled_code_never_runs(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"config": Payload(tmp_path / "ran")}, tmp_path / "v3.ckpt")
    with pytest.raises(tfmcert.InputError, match="could run code"):
        Model(name, tmp_path / "v3.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "other"), [("tabpfn-v2.6", "tabpfn-v3"), ("tabicl-v2", "tabpfn-v3"), ("tabfm", "tabicl-v2")]
)
def test_another_models_checkpoint_is_refused(task, name, other):
    with pytest.raises(tfmcert.InputError, match="cannot load"):
        tfmcert.label_map(name, *task, weights=resolve(other, "miniature").path)


def test_missing_and_wrong_packages(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.3.1")
    with pytest.raises(UnavailableError, match=r"cannot run on tabdpt 1.3.1; pip install 'tabdpt==1.2.\*'"):
        Model("tabdpt-v1.2")
    monkeypatch.undo()
    monkeypatch.setattr(registry.BUILT_IN["tabfm"], "package", "not-installed")
    with pytest.raises(UnavailableError, match="is missing; pip install"):
        Model("tabfm")


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert file_download.hf_hub_url("a/b", "c").startswith(server.url)
    return server


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("tabicl-v2", {"jingang/TabICL/resolve/main/tabicl-regressor-v2-20260212.ckpt": ""}),
        ("tabdpt-v1.2", {"Layer6/TabDPT/resolve/main/tabdpt1_2.safetensors": ""}),
        ("tabfm", {f"pytorch/resolve/main/regression/{file}": file for file in ("config.json", "model.safetensors")}),
    ],
)
def test_the_pretrained_route_on_a_loopback_hub(hub, task, name, files):
    miniature = Model(name, "miniature")
    for index, (route, file) in enumerate(files.items()):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{index}"'}
        hub.routes[route] = 200, headers, (miniature.checkpoint.path / file).read_bytes()
    checkpoint = Model(name).checkpoint
    assert (checkpoint.kind, checkpoint.revision, checkpoint.sha256) == (
        "pretrained",
        COMMIT,
        miniature.checkpoint.sha256,
    )
    hub.requests.clear()
    g, expected = tfmcert.label_map(name, *task), miniature.label_map(*task)
    assert torch.equal(g(g.labels), expected(g.labels))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((403, {}, b""), "refused .HTTP 403 Forbidden.*HF_TOKEN"),
        ((401, {"X-Error-Code": "GatedRepo"}, b""), "licence gate.*HF_TOKEN"),
    ],
)
def test_a_refused_download_takes_one_line(hub, reply, cause):
    hub.routes[".ckpt"] = reply
    with pytest.raises(UnavailableError, match=cause) as error:
        Model("tabicl-v2")
    assert "\n" not in str(error.value)


@pytest.fixture
def tabpfn_cache(tmp_path, monkeypatch):
    from tabpfn.settings import settings

    monkeypatch.setattr(settings.tabpfn, "model_cache_dir", tmp_path)
    monkeypatch.setattr("tabpfn.browser_auth.get_cached_token", lambda: None)
    monkeypatch.setattr("tabpfn.browser_auth.try_browser_login", lambda *_, **__: pytest.fail("it asked for a login"))
    monkeypatch.setattr(webbrowser, "open", lambda *_: pytest.fail("it opened a browser"))
    return tmp_path


def test_tabpfn_from_its_own_cache(tabpfn_cache, task):
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        Model("tabpfn-v3")
    shutil.copy(resolve("tabpfn-v3", "miniature").path, tabpfn_cache / "tabpfn-v3-regressor-v3_default.ckpt")
    g = tfmcert.label_map("tabpfn-v3", *task)
    assert torch.equal(g(g.labels), tfmcert.label_map("tabpfn-v3", *task, weights="miniature")(g.labels))


@pytest.mark.parametrize(("reachable", "cause"), [(True, "licence gate.*TABPFN_TOKEN"), (False, "check the network")])
def test_tabpfns_licence_gate_opens_no_browser(tabpfn_cache, monkeypatch, reachable, cause):
    def model_card(*_, **__):
        if not reachable:
            raise urllib.error.URLError("no route")
        return io.BytesIO(json.dumps({"cardData": {"license_name": "x"}}).encode())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(urllib.request, "urlopen", model_card)
    with pytest.raises(UnavailableError, match=cause):
        Model("tabpfn-v2.6")
    assert "TABPFN_NO_BROWSER" not in os.environ
