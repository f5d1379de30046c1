"""Tables as inputs, as people and their spreadsheets save them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import model, saved
from hypothesis import given
from hypothesis import strategies as st

from onnxparity import UsageError, compare
from onnxparity.inputs import tables
from onnxparity.inputs.tables import Tables
from onnxparity.tensors.values import Spec

WANTED = {
    "zip_code": Spec(np.dtype(object), (None, 1)),
    "income": Spec(np.dtype(np.float32), (None, 1)),
    "kids": Spec(np.dtype(np.int64), (None,)),
}
CLEAN = "zip code,income,kids\n007,1234.5,2\nNA,,0\nMalmö,-0.25,1\n"


def read(content, wanted=WANTED, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (sample,) = Tables(wanted).in_file(Path(name))
    return {name: str(array.tolist()) for name, array in sample.items()}


def test_columns_bind_by_name_and_a_code_stays_text():
    assert read(CLEAN) == {
        "zip_code": "[['007'], ['NA'], ['Malmö']]",
        "income": "[[1234.5], [nan], [-0.25]]",
        "kids": "[2, 0, 1]",
    }


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("income", "INCOME"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("0.25", "0,25"),
        CLEAN.replace("1234.5", '"1,234.50"').replace(",,", ",#N/A,"),
        CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
        CLEAN.replace("1234.5", "1.2345E+03").replace(",2\n", ",2.0\n"),
        CLEAN.replace("\n", ",,\n") + ",,,,\n,,,,\n",
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n").rstrip(),
        ',kids,"zip code ",target,income\n0,2,"007",a,1234.5\n1,0,NA,b,NaN\n2,1,Malmö,c,-.25\n',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_reads_like_a_clean_one(content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("zip code;income;kids\n007;1,234;2\n", '"1,234" in column "income" may be 1234 or 1.234'),
        ("zip code;income;kids\n007;1.234;2\n", '"1.234" in column "income" may be 1.234 or 1234'),
        (CLEAN.replace("-0.25", "12%"), 'column "income" has "12%" in row 2'),
        (CLEAN.replace(",2\n", ",2.5\n"), 'column "kids" has 2.5 in row 0, which is no int64'),
        (CLEAN.replace(",0\n", ",\n"), 'column "kids" has nothing in row 1'),
        (CLEAN.replace("1234.5", "1e99"), 'column "income" has 1e\\+99 in row 0'),
        (CLEAN.replace("income", "pay"), 'no column "income", only "zip code", "pay" and "kids"'),
        ("zip code,income,kids,kids\n007,1,2,3\n", 'two columns "kids"'),
        ("zip code,income,kids\n", "no rows"),
        (CLEAN + "1,2,3,4\n", "Expected 3 fields in line 5"),
        (CLEAN.encode("cp1252"), "not UTF-8 text: save it as CSV UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
    ],
)
def test_what_cannot_be_read_is_named(content, told):
    with pytest.raises(UsageError, match=told):
        read(content)


def test_another_column_settles_the_decimal_mark():
    matrix = {"x": Spec(np.dtype(np.float64), (None, 2))}
    assert read("a;b\n1,234;0,5\n", matrix) == {"x": "[[1.234, 0.5]]"}
    assert read("a,b\n1.234,1\n", matrix) == {"x": "[[1.234, 1.0]]"}


@given(st.lists(st.floats(allow_infinity=False), min_size=1), st.sampled_from([(",", "."), (";", ","), ("\t", ".")]))
def test_numbers_survive_any_dialect(tmp_path_factory, numbers, dialect):
    path = tmp_path_factory.mktemp("table") / "rows.csv"
    pd.DataFrame({"a": numbers, "b": 0.5}).to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    (sample,) = Tables({"x": Spec(np.dtype(np.float64), (None, 2))}).in_file(path)
    np.testing.assert_array_equal(sample["x"][:, 0], numbers)


def test_parquet_and_a_dataframe_give_what_the_csv_does():
    frame = pd.DataFrame(
        {
            "kids": [2, 0, 1],
            "zip code": pd.Categorical(["007", "NA", "Malmö"]),
            "income": pd.array([1234.5, None, -0.25]),
        }
    )
    assert read(frame.to_parquet(), name="rows.parquet") == read(CLEAN)
    assert {name: str(each.tolist()) for name, each in Tables(WANTED).samples(frame)[0].items()} == read(CLEAN)
    with pytest.raises(UsageError, match=r"cannot read rows\.parquet"):
        read(b"PAR1 and no more", name="rows.parquet")


def test_two_files_are_compared_on_a_table_and_a_fixed_batch_gets_its_rows_in_turn():
    sides = [
        saved(model(f"(float[1,2] x) => (float[1,2] y) {{ y = {op}(x) }}"), f"{op}.onnx") for op in ("Relu", "Abs")
    ]
    Path("rows.csv").write_text("a,b\n1,2\n3,4\n5,-6\n")
    result = compare(*sides, "rows.csv", search="none")
    assert result.verdict == "different" and result.failing_input["x"].tolist() == [[5, -6]]
    assert any("in their order" in note for note in result.notes)
    Path("rows.csv").write_text("a,b,target\n1,2,3\n")
    with pytest.raises(UsageError, match='the table has "a", "b" and "target"'):
        compare(*sides, "rows.csv")


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 10)
    with pytest.raises(UsageError, match="the limit for a table"):
        read(CLEAN)


MATRIX = {"x": Spec(np.dtype(np.float32), (None, 2))}


@pytest.mark.parametrize("first", ["1.5e+00,-5.0e+00", "3,3", "1,", "nan,2", "1,5;2;3", "true,0"])
@pytest.mark.parametrize("wanted", [MATRIX, WANTED, {}])
def test_a_first_line_of_numbers_is_no_header(first, wanted):
    with pytest.raises(UsageError, match="has no header"):
        read(f"{first}\n{first}\n", wanted)


def test_numbers_that_the_model_knows_as_names_are_a_header():
    assert read("2020,2021\n1,2\n", {"2021": WANTED["kids"]}) == {"2021": "[2]"}


@pytest.mark.parametrize(
    ("content", "wanted"), [("0,1\n3,4\n", MATRIX), ("A fine film\nA dull one\n", {"text": WANTED["zip_code"]})]
)
def test_a_first_line_that_may_be_either_gets_a_note(content, wanted):
    Path("rows.csv").write_text(content)
    reader = Tables(wanted)
    assert [len(array) for array in reader.in_file(Path("rows.csv"))[0].values()] == [1]
    assert any("taken for its header" in note for note in reader.notes)


def test_an_empty_row_is_left_out_wherever_it_is():
    assert read(CLEAN.replace("NA,", ",,\nNA,") + ",,\n") == read(CLEAN)


def test_one_column_of_text_keeps_its_separators():
    wanted = {"text": Spec(np.dtype(object), (None,))}
    assert read('text\ngood; but slow\n"fine, really"\n', wanted) == {"text": "['good; but slow', 'fine, really']"}


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (CLEAN[:-4], "last row, .*Malmö.* has 2 of 3 cells"),
        (f"Customers 2026\n{CLEAN}", "first line, .Customers 2026., looks like a title"),
        (f"Customers 2026,,\n,,\n{CLEAN}", "first line, .Customers 2026., looks like a title"),
    ],
)
def test_a_row_that_is_cut_off_and_a_title_are_named(content, told):
    with pytest.raises(UsageError, match=told):
        read(content)
