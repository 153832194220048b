import numpy as np
import pandas as pd
import pytest

import tfmcert
from tfmcert.data.contexts import draw_context
from tfmcert.data.sources import CLASS_TABLES, load_table
from tfmcert.data.table import split_target


def table(labels, classes=True):
    return split_target("t", pd.DataFrame({"x": np.arange(len(labels)), "y": labels}), None, classes=classes)


@pytest.mark.parametrize(("name", "count"), list(zip(CLASS_TABLES, [3, 12, 3, 3, 2, 10], strict=True)))
def test_embedded_tables(name, count):
    context = draw_context(load_table(name, classes=True), 100, 4)
    assert len(context.classes) == len(set(context.labels)) == count


@pytest.mark.parametrize(
    ("labels", "given"),
    [
        (["b", "c", "a"] * 20, ["a", "b", "c"]),
        ([3.0, 7.0, -1.0] * 20, [0, 1, 2]),
        (pd.Categorical(["mid", "high", "low"] * 20, ["low", "mid", "high"]), [0, 1, 2]),
    ],
)
def test_names_reach_a_classifier_in_the_order_of_their_indices_and_leave_the_digest_alone(labels, given):
    context = draw_context(table(labels), 20, 2)
    assert context.labels.tolist() == [given[int(index)] for index in context.y]
    assert context.digest == draw_context(table([1, 2, 0] * 20), 20, 2).digest


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.arange(400) % 30 / 7, "30 different values in 400 rows, so it is continuous"),
        (np.arange(400) // 2, "continuous"),
        ([f"id{row}" for row in range(60)], "or an id"),
        ([1, np.inf, 2], "not finite"),
        (["a"] * 3, "every row is of one class"),
        ([[1], [2]], "several values in a cell"),
    ],
)
def test_what_is_not_classes_is_refused(labels, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        table(labels)


def test_many_classes_are_accepted_and_a_context_of_one_is_not():
    assert len(table(np.arange(400) % 100).classes) == 100
    with pytest.raises(tfmcert.InputError, match="holds only one class"):
        draw_context(table(["a"] * 999 + ["b"]), 5, 1)


@pytest.mark.parametrize("other", ["Low", "low.", "low "])
def test_two_spellings_of_a_class_are_reported(other):
    with pytest.warns(tfmcert.TfmcertWarning, match="read as two classes"):
        assert len(table(["low", "high", other]).classes) == 3


def test_regression_points_to_classification():
    with pytest.raises(tfmcert.InputError, match="--task classification"):
        load_table("iris")
    with pytest.warns(tfmcert.TfmcertWarning, match="only 3 values .* --task classification"):
        table([0, 1, 2] * 20, classes=False)


def test_the_users_own_table_comes_before_a_bundled_one(tmp_path, monkeypatch):
    pd.DataFrame({"x": [1, 2, 3], "y": [4, 5, 7]}).to_csv(tmp_path / "wine.csv.gz", index=False)
    monkeypatch.setenv("TFMCERT_DATA", str(tmp_path))
    assert load_table("wine").labels.tolist() == [4, 5, 7]


@pytest.mark.parametrize("path", ["~nouser/x", "x" * 5000 + ".csv", "a\0b.csv"], ids=["user", "long", "nul"])
def test_an_impossible_path_is_no_such_file(path):
    with pytest.raises(tfmcert.InputError, match="no such file"):
        load_table(path)
