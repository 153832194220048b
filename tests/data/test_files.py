import gzip
from io import StringIO

import numpy as np
import pandas as pd
import pytest

import tfmcert
from tfmcert.data import features, files
from tfmcert.data.features import encode_features
from tfmcert.data.sources import load_table

CLEAN = """size,colour,sold,price
1.5,red,2024-01-13,1200.5
,blue,2024-02-01,980.25
-0.25,"dark, red",2024-03-30,15
12,,2024-12-02,7.125
"""
FRAME = pd.read_csv(StringIO(CLEAN), parse_dates=["sold"])
FEATURES = [[1.5, 2, 0], [np.nan, 0, 19], [-0.25, 1, 77], [12, np.nan, 324]]

VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "accounting negatives": CLEAN.replace("-0.25", "(0.25)"),
    "full-width digits": CLEAN.replace("1.5", "\uff11.\uff15"),
    "currency": CLEAN.replace("980.25", "$980.25"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "a trailing separator": CLEAN.replace("\n", ",\n"),
    "missing markers": CLEAN.replace("\n,blue", "\n?,blue").replace("12,,", "12,NA,"),
    "spaces": CLEAN.replace(",", " , ").replace("dark ,  red", "dark, red"),
    "day first": FRAME.to_csv(index=False, date_format="%d.%m.%Y"),
    "month first": FRAME.to_csv(index=False, date_format="%m/%d/%Y"),
    **{
        f"dates as {layout}": FRAME.to_csv(index=False, date_format=layout)
        for layout in ("%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%m/%d/%Y %I:%M:%S %p", "%Y-%m-%d %H:%M:%S UTC")
    },
    "no-break spaces": CLEAN.replace("1200.5", "1\u00a0200.5").replace("size", "size\u00a0"),
    "upper-case header": CLEAN.replace("price", "PRICE"),
}


def assert_read_right(path):
    table = load_table(str(path), "price")
    assert table.labels.tolist() == [1200.5, 980.25, 15, 7.125]
    np.testing.assert_array_equal(encode_features(table.features, table.features)[0], FEATURES)


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants(tmp_path, name):
    (tmp_path / "t.csv").write_text(VARIANTS[name], newline="")
    assert_read_right(tmp_path / "t.csv")


@pytest.mark.parametrize("title", ["Sales, 2024\n\n", "Sales,,,\n"])
def test_a_title_is_left_out_and_reported(tmp_path, title):
    (tmp_path / "t.csv").write_text(title + CLEAN)
    with pytest.warns(tfmcert.TfmcertWarning, match="line 1 of t.csv is taken as a title"):
        assert_read_right(tmp_path / "t.csv")


@pytest.mark.parametrize("footnote", ["\nSource: the land registry\nProvisional,,,\n", "```\n"])
def test_a_footnote_is_left_out_and_reported(tmp_path, footnote):
    (tmp_path / "t.csv").write_text(CLEAN + footnote)
    with pytest.warns(tfmcert.TfmcertWarning, match="of t.csv is taken as a footnote"):
        assert_read_right(tmp_path / "t.csv")


@pytest.mark.parametrize("layout", ["%d %b %Y", "%d %B %Y", "%b %d, %Y"])
def test_dates_that_begin_in_may_can_go_on_with_short_or_whole_names(tmp_path, layout):
    frame = FRAME.assign(sold=FRAME["sold"] + pd.Timedelta(days=120))
    frame.to_csv(tmp_path / "t.csv", index=False, date_format=layout)
    assert_read_right(tmp_path / "t.csv")


def test_a_spreadsheets_error_is_missing_and_reported(tmp_path):
    FRAME.astype({"size": object}).fillna({"size": "#DIV/0!"}).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.warns(tfmcert.TfmcertWarning, match="#DIV/0! in 1 of its cells"):
        assert_read_right(tmp_path / "t.xlsx")


def test_a_workbook_is_read_if_it_has_one_table(tmp_path):
    for name, other in (("one.xlsx", pd.DataFrame({"Read me": ["Prices in euros"]})), ("two.xlsx", FRAME)):
        with pd.ExcelWriter(tmp_path / name) as workbook:
            other.to_excel(workbook, sheet_name="first", index=False)
            FRAME.to_excel(workbook, sheet_name="sales", index=False)
    assert_read_right(tmp_path / "one.xlsx")
    with pytest.raises(tfmcert.InputError, match=r"sheets \['first', 'sales'\]"):
        load_table(tmp_path / "two.xlsx")


@pytest.mark.parametrize("odd", ["{} kg", "EUR {}", "R${}.5", "{}:30", "?"])
def test_numbers_never_become_categories_silently(odd):
    frame = pd.DataFrame({"weight": [odd.format(n) if "{}" in odd or not n else str(n) for n in range(20)]})
    with pytest.warns(tfmcert.TfmcertWarning, match="'weight' is read as categories"):
        encode_features(frame, frame)


def test_other_containers(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    FRAME.to_parquet(tmp_path / "t.parquet")
    FRAME.assign(sold=FRAME["sold"].dt.date).to_parquet(tmp_path / "dates.parquet")
    FRAME.to_excel(tmp_path / "T.XLSX", index=False, startrow=2, startcol=1, engine="openpyxl")
    for path in tmp_path.iterdir():
        assert_read_right(path)


def test_numbers_among_categories_are_reported(tmp_path):
    (tmp_path / "t.csv").write_text("doors,y\n" + "2,1\n3,2\n4+,3\n" * 4)
    with pytest.warns(tfmcert.TfmcertWarning, match="read as categories"):
        assert load_table(tmp_path / "t.csv").features["doors"].nunique() == 3


@pytest.mark.parametrize(
    ("content", "caveat"),
    [("land,2019,2020\nx,1,2\ny,3,4\n", "taken as the header"), ("a,sum,y\n1,,2\n3,,4\n", "no values under .'sum'")],
)
def test_a_doubtful_layout_is_reported(tmp_path, content, caveat):
    (tmp_path / "t.csv").write_text(content)
    with pytest.warns(tfmcert.TfmcertWarning, match=caveat):
        assert load_table(tmp_path / "t.csv").labels.tolist() == [2, 4]


def test_row_names_are_left_out_with_a_warning(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv")
    with pytest.warns(tfmcert.TfmcertWarning, match="row names"):
        assert_read_right(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (b"a\n1\n2\n", "no columns|at least one feature"),
        (b"1.5,2\n3,4\n", "add a header"),
        (b"red,1,2.5\nblue,3,4\n", "add a header"),
        (b"a,b,c\n" + b"x,1,2.5\ny,2,3\n" * 3 + b",,16.5\n", "totals"),
        (b"a,b,c\n" + b"x,1,2.5\ny,2,3\n" * 3 + b"Summe,9,16.5\n", "totals"),
        (b"a,b\n24-08-18,1\n24-09-20,2\n", "day first or month first"),
        (b"a,b\n1,5\n2,5\n", "constant"),
        (b"a,b\n1,NA\n2,?\n", "'b' of t.csv is empty"),
        (b"a,b\n1,5\n2,inf\n", "not finite in 1 of 2 rows, first in row 2"),
        (b"a,b\n1,low\n2,high\n", "not numeric; .* --task classification"),
        (b"a,b\n" + b"1,2\n3,4\n" * 9 + b"l0,5\n", "line 20 is not numeric: 'l0'"),
        (b"a,b\n1,2\n3,4\n#DIV/0!,5\n", "line 4 is not numeric"),
        (b"a,b\n1,\x002\n", "NUL"),
        (b"a;b\n1,234;1\n2,500;2\n", "decimal or thousands"),
        (b"a;b\n1,5;1.5\n2;2\n", "mixes decimal"),
        (b"a,b\n01/02/2024,1\n03/04/2024,2\n", "day first or month first"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "line 3 .* under no column name"),
        (b"a,b\nx,1\ny,2\nTotal,3\n", "line 4 .* 'Total' row"),
        ("größe,b\n1,2\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(tfmcert.InputError, match=cause):
        load_table(str(tmp_path / "t.csv"))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz"])
def test_a_damaged_container_is_refused(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(tfmcert.InputError, match="cannot read"):
        load_table(tmp_path / name)


@pytest.mark.parametrize(
    ("module", "limit", "value", "cause", "names"),
    [
        (files, "MAX_BYTES", 15_000, "is over", ["t.csv", "t.csv.gz", "t.xlsx"]),
        (files, "MAX_CELLS", 1000, "over 1,000 cells", ["t.csv", "t.csv.gz", "t.parquet"]),
        (features, "MAX_FEATURES", 2, "features, and the limit is 2", ["t.csv", "t.xlsx", "t.parquet"]),
    ],
)
def test_limits_hold_for_what_a_file_unpacks_to(tmp_path, monkeypatch, module, limit, value, cause, names):
    large = pd.DataFrame(np.tile([[1000.5, 2000, 3000, 4000], [1, 2, 3, 4]], (250, 1)), columns=list("abcd"))
    large.to_csv(tmp_path / "t.csv", index=False, float_format="%.6f")
    large.to_csv(tmp_path / "t.csv.gz", index=False, float_format="%.6f")
    large.to_excel(tmp_path / "t.xlsx", index=False)
    large.to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(files, "parse_cells", lambda *_: pytest.fail("the cells were parsed"))
    for name in names:
        with pytest.raises(tfmcert.InputError, match=cause):
            load_table(tmp_path / name)
