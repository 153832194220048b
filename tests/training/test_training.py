from dataclasses import replace

import pytest
import torch

from tfmcert.models.model import Model
from tfmcert.models.weights import architecture_of
from tfmcert.training import loop
from tfmcert.training.recipes import RECIPES
from tfmcert_controls.priors import draw_tasks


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
    torch.testing.assert_close(trained, g(g.labels), atol=1e-3, rtol=0)
