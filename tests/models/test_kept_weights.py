"""Estimators that share one load of a checkpoint, against those that read it themselves."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from tfmcert.models.calls import KeptWeights, lazy_copy
from tfmcert.models.model import Model
from tfmcert.models.refits import kept_weights
from tfmcert.models.weights import resolve

ONE_MEMBER = {
    "tabicl-v2": {"n_estimators": 1},
    "tabpfn-v3": {"n_estimators": 1, "inference_precision": "float32"},
    "tabdpt-v1.2": {"n_ensembles": 1},
}


@pytest.fixture
def loads(monkeypatch):
    """The networks that have been filled from a checkpoint."""
    filled, fill = [], torch.nn.Module.load_state_dict
    monkeypatch.setattr(
        torch.nn.Module, "load_state_dict", lambda net, *a, **k: filled.append(net) or fill(net, *a, **k)
    )
    return filled


def bare(name, weights="miniature", task="regression", **options):
    """A user's own factory, and what it predicts."""
    model, script = Model(name, weights, task=task, options=ONE_MEMBER[name] | options), {}
    exec(model.public_source(), script)

    def predict(X, y, X_query, change=lambda network: None):
        estimator = script["make"]()
        estimator.fit(X, y if task == "regression" else (y > 0).astype(int))
        change(model.network(estimator))
        return estimator.predict(X_query, **model.predict_options)

    return script["make"], predict


@pytest.mark.parametrize("name", ONE_MEMBER)
def test_one_load_serves_all_and_none_sees_what_another_does_to_its_network(name, task, loads):
    def spoil(network):
        for parameter in network.parameters():
            parameter.data.mul_(1.1)
        network.register_forward_hook(lambda *_: None)
        network.left_behind = True

    make, predict = bare(name)
    expected, kept = predict(*task), kept_weights(make_pipeline(make()))
    loads.clear()
    with kept:
        assert not np.allclose(predict(*task, spoil), expected)
    with kept, kept:
        found = predict(*task, lambda network: hasattr(network, "left_behind") and pytest.fail("state was shared"))
    np.testing.assert_array_equal(found, expected)
    assert len(loads) == 2
    predict(*task)
    assert len(loads) == 3


@pytest.mark.parametrize(
    ("name", "option"),
    [("tabicl-v2", {}), ("tabpfn-v3", {"inference_precision": "float64"}), ("tabdpt-v1.2", {"clip_sigma": 0.5})],
)
def test_another_checkpoint_task_or_option_never_gets_the_kept_network(name, option, task, tmp_path):
    shipped, untrained = resolve(name, "miniature"), resolve(name, "untrained")
    path = shutil.copy(shipped.path, tmp_path)
    (make, first), (_, other) = bare(name, path), bare(name, untrained.path)
    uses = [first, bare(name, path, **option)[1], other, bare(name, task="classification")[1], first]
    expected = [predict(*task) for predict in uses]
    with kept_weights(make()):
        np.testing.assert_array_equal([predict(*task) for predict in uses], expected)
        shutil.copy(untrained.path, path)
        np.testing.assert_array_equal(first(*task), expected[2])


ONE_NETWORK = torch.nn.Linear(1, 1)
LOADERS_WITH_A_FAULT = {
    "a weight is left random": lambda: torch.nn.Linear(1, 1),
    "an attribute is random": lambda: {"order": torch.randperm(20).tolist()},
    "torch is seeded": lambda: (torch.manual_seed(7), torch.nn.Linear(1, 1))[1],
    "NumPy is seeded": lambda: np.random.seed(7),
    "one network is handed out again": lambda: ONE_NETWORK,
    "it cannot be pickled": lambda: lambda: None,
}


@pytest.mark.parametrize("fault", LOADERS_WITH_A_FAULT)
def test_a_loader_whose_fault_a_copy_would_hide_runs_every_time(fault):
    kept, loader = KeptWeights(), mock.Mock(side_effect=LOADERS_WITH_A_FAULT[fault])
    kept.load("key", loader)
    loader.reset_mock()
    kept.load("key", loader)
    assert loader.call_count == 1


def test_a_network_is_loaded_again_under_another_default_dtype():
    kept, load = KeptWeights(), lambda: torch.ones(1)
    assert kept.load("key", load).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert kept.load("key", load).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_that_lies_in_a_file_can_be_copied_and_written_to(tmp_path):
    torch.save(torch.ones(3), tmp_path / "ones.pt")
    original = torch.load(tmp_path / "ones.pt")
    lazy_copy(original).numpy()[:] = 0
    assert original.tolist() == [1, 1, 1]


def test_an_option_that_a_later_tabicl_reads_while_loading_is_heeded(task, monkeypatch):
    from tabicl import TabICLRegressor

    def load_model(self, real=TabICLRegressor._load_model):
        real(self)
        self.model_.batch_size = self.batch_size

    monkeypatch.setattr(TabICLRegressor, "_load_model", load_model)
    monkeypatch.setattr("tfmcert.models.tabicl._LOADING_OPTIONS", {"model_path"})
    make, _ = bare("tabicl-v2")
    with kept_weights(make()):
        assert [make(batch_size=size).fit(*task[:2]).model_.batch_size for size in (1, 2, 1)] == [1, 2, 1]


def test_a_clone_of_tabfm_takes_no_memory_for_weights_until_it_writes_to_them(task):
    model = Model("tabfm", "miniature", options={"n_estimators": 1, "dtype": "float32"})
    estimator = model.public_estimator()
    assert model.public_estimator().model is estimator.model is not model.public_estimator(dtype="bfloat16").model
    with kept_weights(estimator):
        copied = clone(estimator)
    found = copied.fit(*task[:2]).predict(task[2])
    assert all(map(torch._C._is_cow_tensor, copied.model.parameters()))
    for parameter in copied.model.parameters():
        parameter.data.zero_()
    np.testing.assert_array_equal(estimator.fit(*task[:2]).predict(task[2]), found)
