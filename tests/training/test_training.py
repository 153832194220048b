from dataclasses import replace

import numpy as np
import pytest
import torch

from tfmcert.models.model import Model
from tfmcert.models.weights import architecture_of
from tfmcert.training import loop
from tfmcert.training.__main__ import main
from tfmcert.training.recipes import CLASSIFIER_RECIPES, RECIPES, TABPFN_BUCKET_MEANS
from tfmcert_controls.priors import draw_class_tasks, draw_tasks


@pytest.mark.parametrize("name", RECIPES)
def test_training_is_seeded_and_trains_the_readout_that_is_certified(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CELLS_PER_STEP", 1)
    architecture, recipe, losses = architecture_of(name), replace(RECIPES[name], steps=2), []
    network = [loop.train(architecture, recipe, seed, losses.append) for seed in (1, 0, 0)][-1]
    assert losses[:2] != losses[2:4] == losses[4:]

    architecture.save(network, "miniature", tmp_path / architecture.checkpoint_name)
    task = draw_tasks(1, 30, 2, 1, torch.Generator().manual_seed(0))
    X = task.features[0].clamp(-2, 2)
    X = (X - X[:30].mean()) / X[:30].std(correction=0)
    g = Model(name, tmp_path / architecture.checkpoint_name).label_map(X[:30], task.labels[0], X[30:])
    # TabDPT is trained with its features scattered over its slots; this puts the one feature first.
    monkeypatch.setattr(torch, "rand", lambda *shape: torch.zeros(*shape))
    trained = recipe.predict(network.train(), X[None], g.labels[None])[0]
    trained = trained.softmax(-1) @ TABPFN_BUCKET_MEANS if recipe.buckets else trained
    torch.testing.assert_close(trained, g(g.labels), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [*CLASSIFIER_RECIPES, "tabpfn-v3.5"])
def test_a_classifier_is_trained_on_the_probabilities_that_its_package_gives(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CELLS_PER_STEP", 1)
    architecture = architecture_of(name, "classification")
    recipe = replace(CLASSIFIER_RECIPES.get(name) or RECIPES[name].classifier, steps=1)
    network = loop.train(architecture, recipe, 0, lambda loss: None)
    architecture.save(network, "miniature", path := tmp_path / architecture.checkpoint_name)
    X, labels = torch.linspace(-2, 2, 32)[:, None], torch.arange(30) % 3
    X = (X - X[:30].mean()) / X[:30].std(correction=0)
    unshuffled = {"inference_config": {"CLASS_SHIFT_METHOD": "None"}} if "tabpfn" in name else {}
    member = Model(name, path, task="classification", options=unshuffled).estimator(default=False)
    member.fit(X[:30].numpy(), labels.numpy())
    monkeypatch.setattr(torch, "rand", lambda *shape: torch.zeros(*shape))
    logits = recipe.predict(network.train(), X[None], labels[None].float())[0, :, :3]
    np.testing.assert_allclose(logits.softmax(-1).detach(), member.predict_proba(X[30:].numpy()), atol=1e-3)


def test_the_class_priors_labels_follow_the_function_behind_its_targets():
    tasks = draw_class_tasks(200, 200, 200, 1, 3, torch.Generator().manual_seed(0))
    frequencies = torch.nn.functional.one_hot(tasks.labels.long()).float().mean(1)
    assert frequencies.std(0).min() > 0.1
    assert (frequencies - tasks.targets.mean(1)).abs().mean() < 0.05


def test_checkpoints_are_kept_along_the_way_and_the_shipped_miniature_is_not_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CELLS_PER_STEP", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.chdir(tmp_path)
    shipped = Model("tabdpt-v1.2", "miniature").checkpoint.sha256
    main(["tabdpt-v1.2"], steps=4, every=2)
    *steps, final = (Model("tabdpt-v1.2", path).checkpoint for path in sorted((tmp_path / "trained").iterdir()))
    assert [step.path.name[:11] for step in steps] == ["step-000000", "step-000002", "step-000004"]
    assert len({step.sha256 for step in steps}) == 3
    assert steps[-1].sha256 == final.sha256
    assert Model("tabdpt-v1.2", "miniature").checkpoint.sha256 == shipped
