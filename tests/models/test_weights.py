import gc
import io
import json
import os
import shutil
import urllib.error
import urllib.request
import webbrowser
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download

import tfmcert
from tfmcert.errors import UnavailableError
from tfmcert.models import registry, tabfm
from tfmcert.models.model import Model
from tfmcert.models.random_copy import random_copy
from tfmcert.models.weights import RELEASED_PRESETS, architecture_of, resolve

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


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("tabicl-v2", 27_552_258), ("tabpfn-v3", 53_153_144), ("tabpfn-v2", 7_244_554), ("tabpfn-v2.5", 10_718_218)],
)
def test_released_classifiers_have_their_published_sizes(name, parameters):
    with torch.device("meta"):
        network = architecture_of(name, "classification").build("released")
    assert sum(p.numel() for p in network.parameters()) == parameters


@pytest.mark.parametrize("kind", ["regression", "classification"])
@pytest.mark.parametrize("name", [*registry.PAPER_MODELS, "tabpfn-v3.5"])
def test_miniatures_are_small(name, kind):
    path = resolve(name, "miniature", kind).path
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


def test_a_random_copy_lasts_as_long_as_an_estimator_that_will_read_it():
    estimator = Model("tabicl-v2", "untrained").public_estimator()
    path = Path(estimator.model_path)
    assert path.exists()
    del estimator
    gc.collect()
    assert not path.exists()


@pytest.mark.parametrize("model", ["tabpfn-v3", "tabpfn-v3.5"])
def test_the_released_presets_leave_the_miniatures_tensors_alone(model):
    plain, first, again = (resolve(model, name) for name in ("miniature", *[RELEASED_PRESETS] * 2))
    assert plain.sha256 != first.sha256 == again.sha256
    torch.testing.assert_close(first.tensors(), plain.tensors(), rtol=0, atol=0)
    assert resolve("tabicl-v2", RELEASED_PRESETS) == resolve("tabicl-v2", "miniature")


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
    monkeypatch.setattr(registry, "version_of", lambda _: "1.3.1")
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
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    server.routes["/main/config.json"] = 404, {"X-Error-Code": "EntryNotFound"}, b""  # TabFM's are in subfolders.
    assert file_download.hf_hub_url("a/b", "c").startswith(server.url)
    return server


def serve(hub, name, files, task="regression"):
    """Put the miniature's files at these places in a repository, which can also be listed."""
    miniature = Model(name, "miniature", task=task)
    for index, (route, file) in enumerate(files.items()):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{index}"'}
        hub.routes[f"/{route}"] = 200, headers, (miniature.checkpoint.path / file).read_bytes()
    listing = [{"type": "file", "path": route, "size": len(hub.routes[f"/{route}"][2]), "oid": "0"} for route in files]
    hub.routes["/revision/main"] = 200, {}, json.dumps({"id": name, "sha": COMMIT}).encode()
    hub.routes[f"/tree/{COMMIT}"] = 200, {}, json.dumps(listing).encode()
    return miniature


def tabfm_files(task):
    return {f"{task}/{file}": file for file in ("config.json", "model.safetensors")}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("tabicl-v2", {"tabicl-regressor-v2-20260212.ckpt": ""}),
        ("tabdpt-v1.2", {"tabdpt1_2.safetensors": ""}),
        ("tabfm", tabfm_files("regression")),
    ],
)
def test_the_pretrained_route_on_a_loopback_hub(hub, task, monkeypatch, name, files):
    monkeypatch.setattr(tabfm.TabFMArchitecture, "released_bytes", 0)  # The files served are the miniature's.
    miniature, checkpoint = serve(hub, name, files), Model(name).checkpoint
    assert (checkpoint.kind, checkpoint.revision) == ("pretrained", COMMIT)
    assert checkpoint.sha256 == miniature.checkpoint.sha256
    hub.requests.clear()
    g, expected = tfmcert.label_map(name, *task), miniature.label_map(*task)
    assert torch.equal(g(g.labels), expected(g.labels))
    assert hub.requests == []


def test_the_default_checkpoint_is_the_one_that_the_package_chooses(hub, monkeypatch):
    from tabicl import TabICLRegressor

    monkeypatch.setattr(
        TabICLRegressor, "__init__", partialmethod(TabICLRegressor.__init__, checkpoint_version="v3.ckpt")
    )
    monkeypatch.setattr("tabdpt.estimator._MODEL_NAME", "retrained.safetensors")
    monkeypatch.setattr("tabfm.tabfm_v1_0_0_pytorch.HF_REPO_ID", "google/next")
    monkeypatch.setattr(tabfm.TabFMArchitecture, "released_bytes", 0)
    for name, files, kind, chosen in [
        ("tabicl-v2", {"v3.ckpt": ""}, "regression", "v3.ckpt"),
        ("tabdpt-v1.2", {"retrained.safetensors": ""}, "classification", "retrained.safetensors"),
        ("tabfm", tabfm_files("classification"), "classification", "google--next/snapshots/*/classification"),
    ]:
        hub.routes["/revision/main"] = 404, {}, b""
        with pytest.raises(UnavailableError, match="could not download the default checkpoint"):
            Model(name, task=kind)
        serve(hub, name, files, kind)
        assert Model(name, task=kind).checkpoint.path.match(f"*{chosen}")


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("tabicl-v2", "tabicl._sklearn.regressor.hf_hub_download"),
        ("tabdpt-v1.2", "tabdpt.estimator.hf_hub_download"),
        ("tabfm", "tabfm.tabfm_v1_0_0_pytorch.snapshot_download"),
    ],
)
def test_a_download_that_the_package_broke_is_seen(hub, monkeypatch, name, function):
    monkeypatch.setattr(tabfm.TabFMArchitecture, "released_bytes", 0)
    monkeypatch.setattr(function, lambda: None)
    with pytest.raises(UnavailableError, match=r"TypeError.*the package's code"):
        Model(name)


@pytest.mark.parametrize("weights", ["untrained", resolve("tabicl-v2", "miniature").path])
def test_weights_must_fit_on_the_device_too(monkeypatch, weights):
    monkeypatch.setattr(
        "tfmcert.derivatives.memory.free_bytes", lambda device: 10**5 if device.type == "cuda" else 10**9
    )
    assert resolve("tabicl-v2", weights).path.exists()
    with pytest.raises(UnavailableError, match="weights of tabicl-v2 on cuda:1 take"):
        resolve("tabicl-v2", weights, device="cuda:1")


@pytest.mark.parametrize("weights", ["pretrained", "random"])
def test_weights_that_cannot_fit_are_refused_before_they_are_fetched_or_built(hub, monkeypatch, weights):
    monkeypatch.setattr("tfmcert.derivatives.memory.free_bytes", lambda device: 4 * 2**30)
    with pytest.raises(UnavailableError, match=r"take 6\.14 GiB"):
        Model("tabfm", weights)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((403, {}, b""), "refused .HTTP 403 Forbidden.*HF_TOKEN"),
        ((401, {}, b""), "refused .HTTP 401"),
        ((404, {}, b""), "could not download"),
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


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (None, "licence gate.*TABPFN_TOKEN"),
        (urllib.error.URLError("no route"), "check the network"),
        (urllib.error.HTTPError("", 403, "", {}, None), "refused .HTTP 403"),
    ],
)
def test_tabpfns_licence_gate_opens_no_browser(tabpfn_cache, monkeypatch, failure, cause):
    def model_card(*_, **__):
        if failure:
            raise failure
        return io.BytesIO(json.dumps({"cardData": {"license_name": "x"}}).encode())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(urllib.request, "urlopen", model_card)
    with pytest.raises(UnavailableError, match=cause):
        Model("tabpfn-v2.6")
    assert "TABPFN_NO_BROWSER" not in os.environ


@pytest.fixture
def licensed(tabpfn_cache, monkeypatch):
    """TabPFN's own server accepts the key. The package would then store it in the folder returned."""
    from tabpfn import browser_auth

    keys = tabpfn_cache / "keys"
    replaced = dict(_CACHE_DIR=keys, _TOKEN_FILE=keys / "auth_token", _accepted_repos=set())
    answers = dict(get_cached_token="a key", _get_license_name="x", verify_token=True, check_license_accepted=True)
    for name, value in (replaced | {name: lambda *_, a=answer: a for name, answer in answers.items()}).items():
        monkeypatch.setattr(browser_auth, name, value)
    return keys


def test_tabpfns_download_stores_no_key(licensed, hub):
    served, name = resolve("tabpfn-v3", "untrained", "classification"), "tabpfn-v3-classifier-v3_default.ckpt"
    hub.routes[name] = 200, {"X-Repo-Commit": COMMIT, "ETag": '"0"'}, served.path.read_bytes()
    checkpoint = Model("tabpfn-v3", task="classification").checkpoint
    assert (checkpoint.path, checkpoint.sha256) == (licensed.parent / name, served.sha256)
    assert not licensed.exists()


@pytest.mark.parametrize("status", [401, 403])
def test_the_hubs_refusal_of_tabpfns_file_is_named(licensed, hub, status):
    hub.routes[".ckpt"] = status, {}, b""
    with pytest.raises(UnavailableError, match=f"was refused .HTTP[^;]*{status}"):
        Model("tabpfn-v3")
