import gzip
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import csr_matrix

import tfmcert
from tfmcert.data import files
from tfmcert.data.contexts import draw_context
from tfmcert.data.features import encode_features
from tfmcert.data.sources import load_table

DAYS = [0, 30, None, 9]
DATES = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, unit="D"))
SPANS = DATES - DATES[0]


def arrow(values, kind=None, dictionary=False):
    array = pa.array(values, from_pandas=True)
    array = array.cast(kind) if kind else array
    return pd.Series(pd.arrays.ArrowExtensionArray(array.dictionary_encode() if dictionary else array))


COLUMNS = {
    "Arrow timestamps": arrow(DATES),
    "Arrow timestamps in a zone": arrow(DATES, pa.timestamp("s", "Asia/Tokyo")),
    "Arrow dates": arrow(DATES, pa.date32()),
    "Arrow durations": arrow(SPANS),
    "Arrow decimals": arrow([None if day is None else Decimal(day) for day in DAYS]),
    "Arrow integers": arrow(DAYS),
    "a dictionary of integers": arrow(DAYS, dictionary=True),
    "a dictionary of dates": arrow(DATES, pa.date32(), dictionary=True),
    "categories of timestamps": DATES.astype("category"),
    "categories of durations": SPANS.astype("category"),
    "periods": DATES.dt.to_period("D"),
    "masked integers": pd.Series(DAYS, dtype="Int8"),
    "sparse": pd.Series(DAYS, dtype=float).astype("Sparse[float]"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_equal_values_are_encoded_alike_in_every_dtype(name):
    frame = pd.DataFrame({"x": COLUMNS[name]}).set_axis([7, 3, 3, 1])
    context, queries = encode_features(frame, frame[-1:])
    np.testing.assert_array_equal(context[:, 0], [0, 30, np.nan, 9])
    assert (queries.tolist(), frame["x"].dtype) == ([[9]], COLUMNS[name].dtype)


def test_frames_of_other_makes_are_matched_by_name():
    X = pa.table({"kind": pa.array(["b", "a", None, "b"]).dictionary_encode(), "when": DATES, "x": [1, 2, 3, 4]})
    for queries in (X.select(["x", "kind", "when"]), X.to_pandas().iloc[:, ::-1]):
        for encoded in encode_features(X, queries):
            np.testing.assert_array_equal(encoded, [[1, 0, 1], [0, 30, 2], [np.nan, np.nan, 3], [1, 9, 4]])
    with pytest.raises(tfmcert.InputError, match="same column names"):
        encode_features(X, X.rename_columns(["a", "b", "c"]))


def test_sparse_matrices_are_read_and_complex_numbers_refused():
    np.testing.assert_array_equal(encode_features(csr_matrix(np.eye(3)), np.eye(3))[0], np.eye(3))
    with pytest.raises(tfmcert.InputError, match="complex"):
        encode_features(1j * np.eye(3), np.eye(3))


@pytest.mark.parametrize("first", ["0 kg", "0"])
def test_a_table_warns_of_categories_once_and_its_digest_stays(tmp_path, first):
    frame = pd.DataFrame({"weight": [first, *(f"{row} kg" for row in range(1, 80))], "y": np.arange(80.0)})
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(tfmcert.TfmcertWarning, match="read as categories") as caught:
        table = load_table(tmp_path / "t.csv")
    context = draw_context(table, 40, 4)
    assert len(caught) == 1
    with pytest.warns(tfmcert.TfmcertWarning):
        expected = encode_features(context.X.astype(str), context.X_held_out.astype(str))
    np.testing.assert_equal(encode_features(context.X, context.X_held_out), expected)


ARFF = """% Made-up sales, in a format that commas don't end
@RELATION sales

@attribute 'the size' INTEGER
@attribute\tcolour\t{red, blue, 'dark, red'}
@attribute sold date "yyyy-MM-dd"
@attribute doors {10, 2}
@attribute price real
@data
1.5,red,2024-01-13,2,1200.5
% A remark between rows
?,blue,2024-02-01,10,980.25
{1 'dark, red', 2 2024-03-30, 4 15}
"""


@pytest.mark.parametrize("name", ["t.arff", "T.ARFF.gz", "dataset"])
def test_arff(tmp_path, name):
    content = ARFF.replace("\n", "\r\n").encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    table = load_table(tmp_path / name)
    assert (table.labels.tolist(), table.features.columns[0]) == ([1200.5, 980.25, 15], "the size")
    expected = [[1.5, 2, 0, 2], [np.nan, 0, 19, 10], [0, 1, 77, 10]]
    np.testing.assert_array_equal(encode_features(table.features, table.features)[0], expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ARFF.replace("?,blue", "?,green"), "not valid ARFF .*green.* line 12"),
        (ARFF.replace("?,blue", "?,50%"), "not valid ARFF .*line 12"),
        (ARFF.replace(",980.25", ""), "not valid ARFF .*line 12"),
        (ARFF.replace("real", "relational"), "not valid ARFF .*line 8"),
        (ARFF.partition("1.5")[0], "no rows"),
        ("a,b\n1,2\n", "not valid ARFF"),
    ],
    ids=["value", "percent", "short row", "type", "empty", "CSV"],
)
def test_bad_arff_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "t.arff").write_text(text)
    with pytest.raises(tfmcert.InputError, match=cause):
        load_table(tmp_path / "t.arff")


def test_sparse_arff_counts_as_the_cells_that_it_unpacks_to(tmp_path, monkeypatch):
    (tmp_path / "t.arff").write_text(ARFF + "{}\n" * 300)
    monkeypatch.setattr(files, "MAX_CELLS", 1000)
    with pytest.raises(tfmcert.InputError, match="over 1,000 cells"):
        load_table(tmp_path / "t.arff")
