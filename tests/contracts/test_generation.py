"""Options are found without a profile, all pairs are planned, and a failure is shrunk to its cause."""

import enum
import itertools
import socket
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge

from tfmcert import check_contracts
from tfmcert.contracts import plan
from tfmcert.contracts.plan import Covering, shrunk
from tfmcert.models.model import Model
from tfmcert.models.profiles.checking import specimen_for, specimen_of, suite_for
from tfmcert.models.profiles.tabpfn import save_fit_state


class Loss(enum.Enum):
    SQUARED = 1
    ABSOLUTE = 2


@dataclass
class Config:
    centre: bool = True
    scaling: Literal["standard", "robust"] = "standard"


class Optional(BaseEstimator):
    """A ridge regression whose options do nothing.

    Parameters
    ----------
    solver : {"exact", "iterative"}
        How it solves.
    """

    def __init__(
        self,
        use_cache: bool = False,
        mode: Literal["fast", "careful"] = "fast",
        loss: Loss = Loss.SQUARED,
        config: Config | None = None,
        solver: str = "exact",
        allow_download: bool = False,
        device: Literal["cpu", "cuda"] = "cpu",
        extra: bool = False,
    ):
        self.use_cache, self.mode, self.loss, self.config, self.solver = use_cache, mode, loss, config, solver
        self.allow_download, self.device, self.extra = allow_download, device, extra

    def fit(self, X, y):
        assert (self.allow_download, self.device) == (False, "cpu")
        self.ridge_ = Ridge().fit(X, y)
        return self

    def predict(self, X):
        return self.ridge_.predict(X)


def statuses(report):
    return {outcome.name: outcome.status for outcome in report.contracts}


def test_options_come_from_the_signature_the_docstring_and_configuration_objects():
    report = check_contracts(Optional(), only=["options/*", "routes/*/plain"])
    varied = {name.split("/")[1] for name in statuses(report)}
    expected = "use_cache=True mode=careful loss=ABSOLUTE config.centre=False config.scaling=robust solver=iterative"
    assert varied == {*expected.split(), "extra=True"}
    assert set(statuses(report).values()) == {"holds"}
    assert report.not_varied == {"allow_download": "it may download", "device": "it picks a device"}


@pytest.mark.parametrize("act", ["writes", "connects"])
def test_an_option_that_reaches_outside_is_stopped_and_named(act, tmp_path, server):
    class Reaching(Optional):
        def fit(self, X, y):
            if self.extra and act == "writes":
                (tmp_path / "left").write_text("behind")
            elif self.extra:
                socket.create_connection(server.server_address).sendall(b"GET / HTTP/1.0\r\n\r\n")
            return super().fit(X, y)

    report = check_contracts(Reaching(), only="options/extra=True")
    assert statuses(report) == {"options/extra=True": "skipped"}
    assert report.not_varied["extra"].startswith("it writes in" if act == "writes" else "it uses the network")
    assert not [*tmp_path.iterdir(), *server.requests]


def test_a_fault_where_two_choices_meet_is_one_finding_of_those_two():
    class Faulty(Optional):
        def predict(self, X):
            return super().predict(X) + (self.loss is Loss.ABSOLUTE and len(X) == 1)

    report = check_contracts(Faulty())
    assert [finding.name for finding in report.findings] == ["queries/alone/loss=ABSOLUTE"]
    assert not check_contracts(Faulty(), only=report.findings[0].name).passed
    assert check_contracts(Faulty(), known={"queries/alone/loss=*": "accepted"}).passed


def test_one_relation_that_fails_in_several_ways_on_one_kind_of_input_is_one_finding():
    class Filling(Optional):
        def fit(self, X, y):
            return super().fit(np.nan_to_num(X), y)

        def predict(self, X):
            if np.isnan(X).all(axis=0).any():
                X = X[:, :] * 0
            return super().predict(np.nan_to_num(X))

    report = check_contracts(Filling(), only=["queries/alone/missing", "queries/alone/lists/missing-in-queries"])
    assert {each.kind for each in report.broken} == {"gap", "TypeError"}
    assert [finding.name for finding in report.findings] == ["queries/alone/missing"]


def test_the_methods_of_a_single_member_are_compared_in_a_case_of_their_own():
    class Shortcut(RandomForestClassifier):
        def __init__(self, n_estimators: int = 3):
            super().__init__(n_estimators, random_state=0)

        def predict(self, X):
            return np.roll(super().predict(X), self.n_estimators == 1)

    assert [each.name for each in check_contracts(Shortcut(), only="outputs/likeliest-class/n_*").findings] == [
        "outputs/likeliest-class/n_estimators=1"
    ]


def test_the_rows_cover_every_pair_that_can_meet_unless_a_choice_is_held_to_a_few():
    space = suite_for(specimen_for(Optional())).space
    keys = space.case(key for key, choice in space.choices.items() if choice.plan == "pairs")
    cause = space.case(["options/mode=careful", "tables/outliers"])
    covering = Covering(space, keys)
    covering.forbid(cause)
    rows = covering.next_rows(1000)
    assert all(space.is_possible(row) and not cause <= row for row in rows)
    free = [
        each for each in space.ordered(keys) if not any(space.choices[k].most_rows for k in space.closure(each.key))
    ]
    wanted = [
        both
        for a, b in itertools.combinations(free, 2)
        if a.heeds(b) and b.heeds(a) and space.is_possible(both := space.case([a.key, b.key])) and both != cause
    ]
    assert sum(map(space.cost, wanted)) > 10 * sum(map(space.cost, rows))
    assert [sorted(pair) for pair in wanted if not any(pair <= row for row in rows)] == []


def test_slow_choices_meet_others_last_and_within_their_budget():
    space = suite_for(specimen_for(Optional())).space
    rows = Covering(space, space.case(k for k, c in space.choices.items() if c.plan == "pairs")).next_rows(1000)
    large = [row for row in rows if any("large" in each.tags for each in space.ordered(row))]
    assert len(large) == 2
    assert rows.index(large[0]) > len(rows) / 2
    assert all(len(row) > 15 and max(each.fits for each in space.ordered(row)) < 0.5 for row in large)
    for row in rows:
        slowest = max(each.slowdown for each in space.ordered(row))
        assert space.cost(row) <= max(plan.MOST_COST, plan.FITS_WHEN_SLOW * slowest)


def test_a_choice_with_few_rows_meets_the_plainest_levels_first():
    space = suite_for(specimen_for(Optional())).space
    rows = Covering(space, space.case(k for k, c in space.choices.items() if c.plan == "pairs")).next_rows(1000)
    first = next(row for row in rows if "tables/few-rows" in row)
    assert {"memory/refit", "queries/alone", "tables/missing"} <= first


def test_a_row_that_only_learns_a_signal_covers_no_pair_of_its_options():
    space = suite_for(specimen_for(Optional())).space
    keys = ["outputs/learns/gaps", "options/mode=careful", "options/extra=True"]
    covering = Covering(space, keys)
    covering.cover(space.case(keys))
    assert (covering.covered, covering.next_rows(5)) == (2, [space.case(keys[1:])])


def test_a_known_pair_that_holds_is_tried_alone_and_kept_out_of_the_rows():
    class Faulty(Optional):
        def predict(self, X):
            return super().predict(X) + (self.extra and self.loss is Loss.ABSOLUTE and len(X) == 1)

    entry = dict(contracts=["options/loss=ABSOLUTE/extra=True"], reason="with a lone query", sometimes=True)
    report = check_contracts(Faulty(), known=[entry])
    pair = {"options/loss=ABSOLUTE", "options/extra=True"}
    assert [(each.name, each.status) for each in report.contracts if pair <= each.case] == [
        (entry["contracts"][0], "holds")
    ]


@pytest.mark.parametrize("stem", ["", "of the file", "of the whole path"])
def test_saving_must_spare_the_files_that_are_named_like_the_saved_one(stem, tmp_path):
    class Saving:
        def save_fit_state(self, path):
            stems = {"": path.with_name("own"), "of the file": path.with_suffix("")}
            scratch = Path(f"{stems.get(stem, str(path).replace('model.tabpfn_fit/', 'model/'))}.zip")
            scratch.parent.mkdir(exist_ok=True)
            scratch.write_text("state")
            scratch.rename(path)

    with pytest.raises(AssertionError, match="saving removed") if stem else nullcontext():
        assert save_fit_state(Saving(), tmp_path / "model.pkl").read_text() == "state"


def test_every_case_is_found_again_by_its_name():
    suite = suite_for(specimen_of(Model("tabicl-v2", "miniature")))
    assert [name for name, case in suite.first.items() if suite.space.parsed(name) != case] == []


def test_shrinking_keeps_exactly_the_choices_that_a_failure_needs():
    space = suite_for(specimen_for(Optional())).space
    row = Covering(space, space.case(k for k, c in space.choices.items() if c.plan == "pairs")).next_rows(1)[0]
    for cause in map(space.case, itertools.combinations(sorted(row)[::4], 3)):
        assert shrunk(space, row, cause.__le__) == cause


class Network(BaseEstimator):
    """A kernel smoother in torch, which may ignore its batch size or round its labels."""

    def __init__(self, batch_size: int = 1000, fault=None):
        self.batch_size, self.fault = batch_size, fault

    def fit(self, X, y):
        self.X_, self.y_ = torch.tensor(np.array(X, dtype=float)), torch.tensor(np.array(y, dtype=float))
        self.embed_ = torch.nn.Linear(1, 1, dtype=torch.float64).requires_grad_(False)
        self.embed_.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
        return self

    def predict(self, X):
        labels = self.y_.bfloat16().double() if self.fault == "rounds" else self.y_
        labels = self.embed_(labels[:, None])[:, 0]
        batches = torch.tensor(np.array(X, dtype=float)).split(len(X) if self.fault == "ignores" else self.batch_size)
        return torch.cat([(-(each[:, None] - self.X_).square().sum(2)).softmax(1) @ labels for each in batches]).numpy()


@pytest.mark.parametrize(
    ("fault", "broken"),
    [(None, []), ("ignores", ["memory/bounded/batch_size=3"]), ("rounds", ["network/labels/plain"])],
)
def test_a_batch_size_must_bound_memory_and_labels_must_reach_the_network_apart(fault, broken):
    report = check_contracts(Network(fault=fault), only=["memory/bounded", "network"])
    assert [each.name for each in report.findings] == broken
    assert set(statuses(report).values()) <= {"holds", "broken"}


@pytest.mark.parametrize(("weights", "status"), [("absent", "holds"), ("classifier", "broken")])
def test_wrong_weights_must_be_refused(weights, status):
    class Loading(Optional):
        def fit(self, X, y):
            if self.solver == "absent":
                raise FileNotFoundError(self.solver)
            return super().fit(X, y)

    report = check_contracts(Loading(), only="network/refuses", profile={"wrong_weights": {"x": {"solver": weights}}})
    assert statuses(report) == {"network/refuses/x": status}


@pytest.mark.parametrize(("renames", "status"), [(False, "holds"), (True, "broken")])
def test_what_one_side_saved_the_next_must_load(renames, status, monkeypatch, tmp_path):
    monkeypatch.setenv("TFMCERT_CACHE", str(tmp_path))
    old = suite_for(specimen_for(Optional()))
    saved = old.bench.saved()
    old.close()
    if renames:
        monkeypatch.setattr(Optional, "fit", lambda self, X, y: vars(self).update(linear_=Ridge().fit(X, y)))
        monkeypatch.setattr(Optional, "predict", lambda self, X: self.linear_.predict(X))
    new = suite_for(specimen_for(Optional()), saved=saved)
    assert statuses(new.report(*new.selected("upgrade"))) == {"upgrade/pickled": status}


@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabdpt-v1.2", "tabfm"])
def test_nearly_every_argument_of_a_package_is_varied_or_has_a_reason(name):
    suite = suite_for(specimen_of(Model(name, "miniature")))
    unexplained = [path for path, why in suite.space.not_varied.items() if "no other value" in why and "." not in path]
    assert len(unexplained) <= 0.1 * len(suite.specimen.parameters), unexplained
