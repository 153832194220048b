"""The forms in which a model is handed out: its options, its public estimator, its classifier and its forecast."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline

import tfmcert
from tfmcert.errors import AssumptionError, UnavailableError
from tfmcert.measure.subjects import Bare
from tfmcert.models import registry, tabfm
from tfmcert.models.adapter import LEVELS
from tfmcert.models.model import Model
from tfmcert.models.refits import device_of, forecast, prepare_for_refits

TWO_MEMBERS = {
    "tabicl-v2": {"n_estimators": 2, "kv_cache": True},
    "tabpfn-v3": {"n_estimators": 2, "inference_precision": "float32"},
    "tabpfn-v2.6": {"n_estimators": 2, "inference_precision": "float32"},
    "tabfm": {"n_estimators": 2, "dtype": "float32"},
    "tabdpt-v1.2": {"n_ensembles": 2, "normalizer": "None"},
}


def small(name, task="regression", weights="miniature"):
    return Model(name, weights, task=task, options=TWO_MEMBERS[name])


def untrained_member(name, task="regression"):
    try:
        return Model(name, "untrained", task=task).estimator(default=False)
    except UnavailableError as error:
        pytest.skip(str(error))


def blobs(classes, rows):
    """Classes that lie far apart on a circle, in no particular order."""
    generator = np.random.default_rng(0)
    indices = generator.permutation(rows) % classes
    angles = 2 * np.pi * indices / classes
    return np.stack([np.cos(angles), np.sin(angles)], 1) + generator.normal(size=(rows, 2)) / (3 * classes), indices


@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabfm", "tabdpt-v1.2"])
def test_the_public_estimator_is_bare_and_its_source_builds_the_same(name, task):
    (X, y, X_query), model = task, small(name)
    source, script = model.public_source(), {}
    exec(source, script)
    assert "tfmcert" not in source.replace(str(model.checkpoint.path), "")
    predictions = []
    for estimator in (model.public_estimator(), script["make"]()):
        assert type(estimator).__module__.startswith(model.adapter.package)
        assert not [name for name in vars(estimator) if hasattr(type(estimator), name) or name.endswith("_")]
        prepare_for_refits(estimator).fit(X, y)
        predictions.append(estimator.predict(X_query, **model.predict_options))
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("tabicl-v2", {"outlier_threshold": 0.5}),
        ("tabpfn-v3", {"inference_config": {"OUTLIER_REMOVAL_STD": 0.5}}),
        ("tabfm", {"outlier_threshold": 0.5}),
        ("tabdpt-v1.2", {"clip_sigma": 0.5}),
    ],
)
def test_an_option_reaches_the_ensemble_and_the_member(name, option, task):
    def predictions(options):
        model = Model(name, "miniature", options=TWO_MEMBERS[name] | options)
        assert {"n_estimators", "n_ensembles"} & set(model.ensemble_only_options)
        g, ensemble = model.label_map(*task), model.estimator(default=True)
        ensemble.fit(*task[:2])
        return np.stack([g.to_raw(g(g.labels)), ensemble.predict(task[2])])

    plain = predictions({})
    assert np.abs(predictions(option) - plain).max(axis=1).min() > 0.01
    assert np.abs(plain[0] - plain[1]).max() > 1e-4


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("tabicl-v2", {"n_estimator": 2}, "did you mean 'n_estimators'"),
        ("tabdpt-v1.2", {"temperature": 2}, "unknown option of TabDPTRegressor"),
        ("tabpfn-v3", {"inference_config": {"FINGERPRINT": True}}, "key of TabPFN's inference_config"),
        ("tabpfn-v3", {"inference_config": 3}, "must be a table"),
        ("tabfm", {"dtype": "float31"}, "did you mean 'float32'"),
        ("tabicl-v2", {"model_path": "other.ckpt"}, "choose the weights"),
        ("tabdpt-v1.2", {"normalizer": "none"}, "with these options: ValueError: normalizer must be"),
    ],
)
def test_a_wrong_option_is_an_input_error(name, options, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        Model(name, "miniature", options=options).estimator(default=True)


def test_an_added_model_takes_options_through_set_params(monkeypatch):
    class Added(tfmcert.Adapter):
        package, replay = "scikit-learn", None
        load = load_default = staticmethod(lambda checkpoint, device: Ridge())

    monkeypatch.setitem(registry.BUILT_IN, "added", Added())
    weights = small("tabicl-v2").checkpoint.path
    model = Model("added", weights, options={"alpha": 3})
    assert (model.estimator(default=True).alpha, model.public_estimator(alpha=4).alpha) == (3, 4)
    assert (Model("added", weights).public_estimator().alpha, model.adjustments_of(default=True)) == (1, {})
    with pytest.raises(tfmcert.InputError, match="has no classifier"):
        Model("added", weights, task="classification")


def test_one_miniature_of_tabpfn_v3_5_has_skill_on_both_tasks_with_the_packages_defaults():
    regressor, classifier = (Model("tabpfn-v3.5", "miniature", task=task) for task in ("regression", "classification"))
    assert regressor.checkpoint.path == classifier.checkpoint.path
    X, noise = np.hsplit(np.random.default_rng(0).normal(size=(200, 4)), [3])
    X[:, 1] = X[:, 1] > 0
    y = np.sin(X[:, 0]) + X[:, 1] + 0.2 * noise[:, 0]
    found = (
        regressor.public_estimator().fit(X[:100], y[:100]).predict(X[100:], output_type="main", quantiles=[0.1, 0.9])
    )
    assert np.mean((found["mean"] - y[100:]) ** 2) < 0.2 * y.var()
    assert 0.65 < np.mean((found["quantiles"][0] < y[100:]) & (y[100:] < found["quantiles"][1])) < 0.95
    classes = np.digitize(y, [0, 1])
    assert classifier.public_estimator().fit(X[:100], classes[:100]).score(X[100:], classes[100:]) > 0.7


@pytest.mark.parametrize("name", TWO_MEMBERS)
def test_a_classifier_miniature_tells_text_classes_apart(name):
    X, indices = blobs(3, 75)
    names, model = np.array(["pear", "apple", "fig"])[indices], small(name, "classification")
    estimator = model.estimator(default=True)
    estimator.fit(X[:60], names[:60])
    assert estimator.classes_.tolist() == ["apple", "fig", "pear"]
    assert estimator.predict(X[60:]).tolist() == names[60:].tolist()
    probabilities = estimator.predict_proba(X[60:])
    copied = pickle.loads(pickle.dumps(copy.deepcopy(estimator)))
    copied.fit(X[:30], names[:30])
    assert not np.allclose(copied.predict_proba(X[60:]), probabilities)
    np.testing.assert_array_equal(estimator.predict_proba(X[60:]), probabilities)
    with pytest.raises(tfmcert.InputError, match="no derivatives"):
        model.label_map(X, indices, X)


@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabdpt-v1.2", "tabdpt-v1.3"])
def test_many_classes(name):
    (X, indices), estimator = blobs(18, 90), untrained_member(name, "classification")
    estimator.fit(X, indices)
    np.testing.assert_allclose(estimator.predict_proba(X[:2]) @ np.ones(18), 1, atol=1e-5)


def test_tabdpts_probabilities_are_those_of_its_ensemble():
    (X, indices), model = blobs(3, 30), Model("tabdpt-v1.2", "untrained", task="classification")
    ours, bare = model.estimator(default=True).fit(X, indices), model.public_estimator()
    bare.fit(X, indices)
    np.testing.assert_array_equal(ours.predict_proba(X), bare.ensemble_predict_proba(X, seed=0))


@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabfm"])
def test_a_regressors_checkpoint_is_no_classifier(name):
    with pytest.raises(tfmcert.InputError, match="classifier"):
        Model(name, small(name).checkpoint.path, task="classification").estimator(default=True)


@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabdpt-v1.3", "scikit-learn"])
def test_a_forecasts_density_agrees_with_its_quantiles(name, task):
    estimator = BayesianRidge() if name == "scikit-learn" else untrained_member(name)
    X, y, X_query = task
    estimator.fit(X, 50 + 7 * y)
    first = forecast(estimator, X_query[:1], np.zeros(1))
    quartiles = first.quantiles[0, np.isin(LEVELS, [0.25, 0.75])]
    between = np.linspace(*quartiles, 400)
    density = np.exp(forecast(estimator, X_query[[0] * len(between)], between).log_density)
    assert integrate.trapezoid(density, between) == pytest.approx(0.5, abs=0.01)
    assert quartiles[0] < first.points["median"][0] < quartiles[1]
    assert first.points["mean"] == pytest.approx(estimator.predict(X_query[:1]), rel=1e-4)


def test_a_packages_own_failure_is_not_blamed_on_the_adapter(task, monkeypatch):
    def refuse(*_):
        raise ValueError("Input X contains NaN")

    monkeypatch.setattr("tabicl.TabICLRegressor.fit", refuse)
    with pytest.raises(AssumptionError, match=r"tabicl \S+ itself fails on this table .ValueError: Input X") as error:
        tfmcert.label_map("tabicl-v2", *task, weights="miniature")
    assert "adapter" not in str(error.value)


def test_a_map_names_its_features_and_its_network(task):
    (X, y, X_query), model = task, Model("tabdpt-v1.2", "miniature")
    tables = [(X, y, X_query), (X, -y, X_query), (X[::-1], y, X_query), (X, y, X_query + 1)]
    g, relabelled, *others = (model.label_map(*table) for table in tables)
    assert g.features_digest == relabelled.features_digest not in [other.features_digest for other in others]
    torch.testing.assert_close(dict(g.network.state_dict()), model.checkpoint.tensors())


def test_mps_is_refused():
    with pytest.raises(UnavailableError, match="no float64"):
        Model("tabicl-v2", "miniature", device="mps")


def test_a_costly_ensemble_is_announced(monkeypatch):
    monkeypatch.setattr(tabfm, "COSTLY", 1e6)
    small("tabfm").estimator(default=True)
    with pytest.warns(tfmcert.TfmcertWarning, match="32 passes"):
        Model("tabfm", "miniature").estimator(default=True)


@pytest.mark.parametrize("name", ["tabicl-v2", "tabdpt-v1.2"])
def test_the_cpu_starts_no_gpu(name, task, monkeypatch):
    """As with a driver that is older than torch's build: GPUs can be counted, and not started."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    assert len(tfmcert.label_map(name, *task, weights="miniature").labels) == len(task[1])


@pytest.mark.parametrize(
    ("name", "chosen", "other"), [("tabicl-v2", "use_amp", "use_fa3"), ("tabdpt-v1.2", "compile", "use_flash")]
)
def test_on_a_gpu_the_ensemble_stays_in_float32_unless_the_user_chose_otherwise(name, chosen, other, monkeypatch):
    model, given = Model(name, "miniature", options={chosen: True}), []
    assert model.pinned_options == model.adjustments_of(default=True) == {}
    construct = model.adapter.construct
    monkeypatch.setattr(
        model.adapter, "construct", lambda path, _, options: given.append(options) or construct(path, "cpu", {})
    )
    for model.device in ("cpu", "cuda", "cuda:0"):
        model.estimator(default=True)
    assert given == [{chosen: True}, *[{chosen: True, other: False}] * 2]
    assert list(model.pinned_options) == list(model.adjustments_of(default=True)) == [other]


def test_a_bare_estimator_is_recorded_on_the_device_that_it_will_use(monkeypatch):
    from tabicl import TabICLRegressor
    from tabpfn import TabPFNClassifier

    holder = Ridge()
    holder.network = torch.nn.Linear(1, 1, device="meta")
    estimators = TabICLRegressor(), make_pipeline(TabPFNClassifier()), TabICLRegressor(device="cpu"), Ridge(), holder
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert list(map(device_of, estimators)) == ["cuda", "cuda:0", "cpu", "cpu", "meta"]
    recorded = Bare(TabICLRegressor, {}).provenance()
    assert recorded.device == recorded.options["device"] == "cuda"
