"""A user's file as their own code would read it."""

import warnings

import numpy as np
import pandas as pd
import pytest

import tfmcert
from tfmcert.data.sources import load_raw_table, load_table

ROWS = np.arange(40)
FRAME = pd.DataFrame(
    {
        "Area (m²)": np.where(ROWS % 7 == 3, np.nan, ROWS * 1.25),
        "rooms": ROWS % 5,
        "town": [["Zürich", "Köln", None, "São Paulo"][row % 4] for row in ROWS],
        "damage": [["none", "mild", "severe"][row % 3] for row in ROWS],
        "ticket": [f"PC {row}" if row % 4 == 0 else str(1000 + row) for row in ROWS],
        "garden": ROWS % 3 == 0,
        "insured": [[True, False, np.nan][row % 3] for row in ROWS],
        "sold": pd.date_range("2024-01-13", periods=40, freq="3D"),
        "price": 100.5 + ROWS**2,
    }
)
WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "german.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def saved(frame, folder, name="t.csv"):
    WRITERS[name](frame, folder / name)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_the_frame_is_the_one_that_pandas_reads_from_a_clean_file(tmp_path, name):
    expected = pd.read_csv(saved(FRAME, tmp_path), parse_dates=["sold"])
    table = load_raw_table(saved(FRAME, tmp_path, name), "PRICE")
    pd.testing.assert_frame_equal(table.X.assign(price=table.y), expected)
    assert (table.target, table.task) == ("price", "regression")
    assert table.digest == load_raw_table(tmp_path / "t.csv").digest
    assert table.digest != load_raw_table(saved(FRAME.rename(columns={"rooms": "beds"}), tmp_path)).digest


def test_parquet_keeps_its_dtypes_and_a_time_zone_is_kept(tmp_path):
    frame = FRAME.astype({"town": "category", "rooms": "Int8", "insured": "boolean"})
    frame["sold"] = frame["sold"].dt.tz_localize("UTC")
    frame.set_axis(ROWS[::-1]).to_parquet(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(load_raw_table(tmp_path / "t.parquet").X, frame.drop(columns="price"))
    assert load_raw_table(saved(frame, tmp_path)).X["sold"].tolist() == frame["sold"].tolist()


def test_repeated_names_are_numbered_as_pandas_does(tmp_path):
    path = saved(FRAME[["rooms", "garden", "rooms", "price"]], tmp_path)
    assert [*load_raw_table(path).X, "price"] == list(pd.read_csv(path))


@pytest.mark.parametrize(
    ("target", "task", "values"),
    [("damage", "classification", 3), ("insured", "classification", 2), ("rooms", "classification", 5)],
)
def test_the_target_decides_the_task(tmp_path, target, task, values):
    table = load_raw_table(saved(FRAME, tmp_path), target)
    assert (table.task, table.y.nunique(), table.y.tolist()) == (task, values, FRAME[target].dropna().tolist())
    assert load_raw_table(tmp_path / "t.csv", "rooms", "regression").task == "regression"


def test_a_minus_among_pluses_is_a_class(tmp_path):
    path = saved(FRAME.assign(price=["+", "-"] * 20), tmp_path)
    assert load_raw_table(path).y.value_counts().to_dict() == {"+": 20, "-": 20}


def test_rows_without_a_target_are_left_out_and_counted(tmp_path):
    frame = FRAME.drop(columns="ticket")
    table, kept = load_raw_table(path := saved(frame, tmp_path), "Area (m2)"), frame.dropna(subset="Area (m²)")
    assert table.notes == ("the target 'Area (m²)' of t.csv is missing in 6 of 40 rows, which are left out",)
    assert (table.X["price"].tolist(), table.y.tolist()) == (kept["price"].tolist(), kept["Area (m²)"].tolist())
    with pytest.warns(tfmcert.TfmcertWarning, match="missing in 6 of 40 rows"):
        assert load_table(path, "Area (m²)").labels.tolist() == table.y.tolist()


def test_a_sample_is_seeded_keeps_rows_whole_and_says_so(tmp_path):
    table = load_raw_table(saved(FRAME, tmp_path))
    sample = table.sample(25)
    assert sample.notes[-1] == "a sample of 25 of the 40 rows of t.csv is used"
    assert sample.y.is_unique
    assert not sample.y.is_monotonic_increasing
    assert sample.X["rooms"].tolist() == (np.sqrt(sample.y - 100.5) % 5).tolist()
    assert sample.digest == table.sample(25).digest != table.sample(25, seed=1).digest
    assert table.sample(40).notes == table.notes


@pytest.mark.parametrize(
    ("rows", "target", "cause"),
    [
        (40, "prize", "price"),
        (6, "price", "too small.* has 6"),
        (1, "town", "too small"),
        (40, "town", "numeric"),
    ],
)
def test_the_usual_errors_quote_no_cell(tmp_path, rows, target, cause):
    with pytest.raises(tfmcert.InputError, match=cause) as error:
        load_raw_table(saved(FRAME[:rows], tmp_path), target, "regression")
    assert not any(cell in str(error.value) for cell in ("Zürich", "100.5", "PC 0", "mild"))


def test_no_warning_quotes_a_cell(tmp_path):
    frame = pd.DataFrame(
        {"doors": ["77", "78", "79", "77 secret"] * 10, "mass": [f"77{row} secret" for row in ROWS]}
        | {"code": [771, 772] * 20, "kind": ["secret", "Secret."] * 20}
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_table(saved(frame, tmp_path), "code")
        load_table(tmp_path / "t.csv", "kind", classes=True)
    messages = {str(one.message) for one in caught}
    assert len(messages) == 4
    assert not any("secret" in message.lower() or "77" in message for message in messages)


def test_the_sheet_with_the_target_is_chosen(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"column": ["price", "rooms"], "unit": ["EUR", ""]}).to_excel(workbook, sheet_name="key")
        FRAME.to_excel(workbook, sheet_name="sales", index=False, startrow=2)
        FRAME[["rooms", "town"]].to_excel(workbook, sheet_name="lets", index=False)
        pd.DataFrame(columns=["price", "rent"]).to_excel(workbook, sheet_name="template", index=False)
        pd.DataFrame().to_excel(workbook, sheet_name="blank")
    assert load_raw_table(path, "Price").y.tolist() == FRAME["price"].tolist()
    causes = {"rooms": r"sheets \['sales', 'lets'\]", "prize": "price", "rent": "it has 0", None: "--target"}
    for target, cause in causes.items():
        with pytest.raises(tfmcert.InputError, match=cause):
            load_raw_table(path, target)
