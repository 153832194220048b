"""A planted fault is placed where it was planted."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

from tfmcert.gate.first_layer import AFTER, BEFORE, UNALIGNED, locate
from tfmcert.gate.judging import gate
from tfmcert.measure.case import Case
from tfmcert.measure.measurements.layers import LAYERS, Reading, distance, tracing
from tfmcert.measure.pipeline import Bench, context_for, measure
from tfmcert.measure.record import Result
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.models import registry
from tfmcert.models.weights import resolve


def setting_of(model, **options):
    fixed = dict(data="diabetes", label="diabetes", weights="miniature", rows=16, queries=2, contexts=1)
    return Setting(model=model, **fixed | options)


@cache
def ensemble(model):
    """A fitted case of the default ensemble, its network, and its readings before any fault."""
    setting, bench = (
        setting_of(model, method="black-box", estimator={"n_ensembles" if "dpt" in model else "n_estimators": 2}),
        Bench(),
    )
    case = Case(bench.subject(setting), setting, 0, context_for(bench.table(setting), setting, 0))
    clean = read(case)
    case.refitter.estimator.fit = lambda *_: None  # Another fit would bring a network without the planted fault.
    return case, case.subject.model.network(case.refitter.estimator), clean


def read(case):
    return Result().adding(LAYERS.run(case), LAYERS, LAYERS.readings)


def blocks(network):
    stacks = ((name, m) for name, m in network.named_modules() if isinstance(m, torch.nn.ModuleList))
    found = [f"{name}.{index}" for name, stack in stacks for index in range(len(stack))]
    return [name for name in found if not any(name.startswith(f"{other}.") for other in found)]


@contextmanager
def in_weights(block):
    name, weight = max(block.named_parameters(), key=lambda item: item[1].numel())
    original = weight.data
    weight.data = original * (1 + 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))).to(
        original
    )
    yield name
    weight.data = original


@contextmanager
def in_code(block):
    inner = [m for m in block.modules() if isinstance(m, torch.nn.Linear)]
    for linear in inner:
        linear.forward = lambda x, plain=linear.forward: 1.05 * plain(x)
    yield None
    for linear in inner:
        del linear.forward


@pytest.mark.parametrize("fault", [in_weights, in_code])
@pytest.mark.parametrize("model", registry.PAPER_MODELS)
def test_a_fault_in_any_block_is_placed_there(model, fault):
    case, network, clean = ensemble(model)
    assert len(blocks(network)) >= 3
    for name in blocks(network):
        with fault(network.get_submodule(name)) as tensor:
            found = locate(clean, read(case))
        assert found.place == name, found.explain()
        assert list(found.tensors) == ([f"{name}.{tensor}"] if tensor else [])
    assert locate(clean, read(case)).place is None


@pytest.mark.parametrize("model", registry.PAPER_MODELS)
def test_faults_around_the_network_are_placed_outside_it(model, monkeypatch):
    case, _, clean = ensemble(model)
    estimator = case.refitter.estimator
    predict = estimator.predict
    monkeypatch.setattr(estimator, "predict", lambda X: predict(X * 1.05))
    assert locate(clean, read(case)).place == BEFORE
    monkeypatch.setattr(estimator, "predict", lambda X: predict(X) * 1.01)
    assert locate(clean, read(case)).place == AFTER


def test_the_gate_names_the_block_and_the_tensor(cli, grid, tmp_path):
    checkpoint = torch.load(resolve("tabicl-v2", "miniature").path, weights_only=True)
    checkpoint["state_dict"][tensor := "icl_predictor.tf_icl.blocks.1.linear2.weight"] *= 1.2
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    for name, weights in (("old", "miniature"), ("new", "edited.ckpt")):
        cli("run", grid(models=["tabicl-v2"], weights=weights, contexts=1, rows=12), "--out", tmp_path / name)
    cli("gate", tmp_path / "old", "--update-baseline --baseline", baseline := tmp_path / "baseline.json")
    assert baseline.stat().st_size < 12_000
    found = cli("gate --json", tmp_path / "new", "--baseline", baseline).json
    assert found["first_layer"] == "icl_predictor.tf_icl.blocks.1"
    assert found["settings"][0]["drift_by_depth"]["icl_predictor.tf_icl.blocks.0"] == 0
    assert f"moved: 1, by relative change {tensor}" in cli("gate", tmp_path / "new", "--baseline", baseline).out


def test_a_readout_that_breaks_the_adapter_is_still_placed(monkeypatch):
    from tabicl import TabICLRegressor

    setting = setting_of("tabicl-v2", method="sketch", stop_above=0)
    baseline, predict = {("tabicl-v2", "diabetes"): measure(setting)}, TabICLRegressor.predict
    monkeypatch.setattr(TabICLRegressor, "predict", lambda *args: 1.01 * predict(*args))
    outcome = gate([SettingRun(setting, measure(setting))], baseline)
    assert (outcome.passed, outcome.first_layer) == (False, AFTER)


class Toy(torch.nn.Module):
    def __init__(self, depth=3, gain=1.0, stack="blocks"):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.gain, self.stack = torch.nn.LayerNorm(4), gain, stack
        self.add_module(stack, torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(depth)))

    def forward(self, x):
        for index, block in enumerate(self.get_submodule(self.stack)):
            x = block(self.norm(x) * (self.gain if index == 2 else 1))
        return x

    def read(self):
        with tracing(self) as trace:
            self(torch.arange(8.0).reshape(2, 4) ** 2)
        return Result(
            readings={"layers": {f"{side} {name}".strip(): r.stored() for (name, side), r in trace.readings.items()}}
        )


@pytest.mark.parametrize("other", [dict(depth=4), dict(stack="layers")])
def test_added_or_renamed_modules_are_not_guessed_at(other):
    assert locate(Toy().read(), Toy(**other).read()).place == UNALIGNED


def test_code_between_blocks_is_blamed_on_neither_them_nor_a_shared_module():
    found = locate(Toy().read(), Toy(gain=1.1).read())
    assert (found.place, found.sentence.endswith("before blocks.2")) == ("the network", True)


def test_readings_keep_distances_however_the_values_arrive():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(5000, generator=generator)
    whole = Reading().add(x).stored()
    assert Reading().add([x[:1500], {"b": x[1700:], "a": x[1500:1700]}]).stored() == pytest.approx(whole)
    moves = [Reading().add(x + 0.01 * torch.randn(5000, generator=generator)).stored() for _ in range(200)]
    assert sum(distance(whole, moved) ** 2 for moved in moves) / 200 == pytest.approx(1e-4, rel=0.15)
