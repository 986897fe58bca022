"""Tables as people save them give the clean file's result, or an error that names the line."""

import gzip
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from functional_nn import data
from functional_nn.data.tables import _csv

CLEAN = """\
length,mass,colour,kind
1.5,1200,red,cat
2.25,,blue,dog
-3.125,950,red,cat
4.5,1010,,dog
5.75,2300,blue,cat
6.5,1750,red,dog
"""


def read(tmp_path, content, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return data.read_table(path, **options)


def learn(table, rows=None, **kinds):
    rows = np.arange(len(table)) if rows is None else rows
    return data.Columns.learn(table, rows, table.names[:-1], table.names[-1], data.Kinds(**kinds))


def encode(columns, source):
    table = source if isinstance(source, data.Table) else columns.open(source)
    return columns.encode(table).take(np.arange(len(table)))


def labels(table, name):
    targets = data.labelled_rows(table, name)[1]
    return [targets.class_names[number] for number in targets.y]


def each_line(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


SAVED_AS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "dots in thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "commas in thousands": CLEAN.replace("1200", '"1,200"'),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Pets, measured\n\n" + CLEAN,
    "padded title": "Pets,,,\nExported,2020-01-01,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("dog\n", "dog\n\n,,,\n"),
    "header case and spaces": CLEAN.replace("length,mass", " Length , MASS "),
    "value case": CLEAN.replace("950,red,cat", "950, Red ,Cat"),
    "missing marks": CLEAN.replace("2.25,", "2.25,N/A").replace("1010,", "1010,NA"),
    "quotes": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "trailing delimiter": each_line(lambda _, line: line + ","),
    "index column": each_line(lambda number, line: f"{number or ''},{line}"),
    "total row": CLEAN + "Total,7210,,\n",
    "repeated header": CLEAN.replace("4.5", "length,mass,colour,kind\n4.5"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_result(tmp_path, name):
    clean, table = read(tmp_path, CLEAN, "clean.csv"), read(tmp_path, SAVED_AS[name])
    want = encode(learn(clean), clean)
    np.testing.assert_array_equal(encode(learn(table), table), want)
    np.testing.assert_array_equal(encode(learn(clean), learn(clean).open(table.path)), want)
    assert labels(table, "kind") == ["cat", "dog"] * 3


def test_features_are_scaled_by_the_training_rows_alone(tmp_path):
    table = read(tmp_path, gzip.compress(CLEAN.encode()), "table.csv.gz")
    features = encode(learn(table, np.array([0, 1, 2, 4])), table)
    length = np.array([1.5, 2.25, -3.125, 4.5, 5.75, 6.5])
    seen = length[[0, 1, 2, 4]]
    np.testing.assert_allclose(features[:, 0], (length - seen.mean()) / seen.std(), rtol=1e-6)
    assert features[1, 1] == 0 and features[:, 2].tolist() == [0, 1, 0, 0, 0, 0]
    assert features[:, 3:].tolist() == [[0, 1], [1, 0], [0, 1], [0, 0], [1, 0], [0, 1]]


def test_a_long_table_gives_the_same_on_threads(tmp_path):
    header, _, rows = CLEAN.partition("\n")
    short, long = read(tmp_path, CLEAN), read(tmp_path, f"{header}\n{rows * 2000}", "long.csv")
    columns = learn(long)
    assert columns.describe() == ["numbers: length, mass", "categories: colour (3)"]
    np.testing.assert_array_equal(encode(columns, long), np.tile(encode(columns, short), (2000, 1)))


def test_a_large_offset_loses_no_digits(tmp_path):
    table = read(tmp_path, "time,y\n1700000000001,0\n1700000000003,1\n")
    assert encode(learn(table), table).ravel().tolist() == [-1, 1]


def test_columns_match_by_name_in_any_order(tmp_path):
    table = read(tmp_path, CLEAN)
    columns, want = learn(table), encode(learn(table), table)[:1]
    other = read(tmp_path, "Colour;note;MASS;length\nred;x;1200;1,5\n", "other.csv")
    np.testing.assert_array_equal(encode(columns, columns.open(other.path)), want)
    given = {"colour": ["red"], "mass": [1200], "length": [1.5]}
    np.testing.assert_array_equal(encode(columns, columns.open(given)), want)
    with pytest.raises(ValueError, match="no column 'mass'"):
        encode(columns, columns.open({"colour": ["red"], "length": [1.5]}))


def test_a_table_without_a_header_keeps_its_first_row_and_matches_by_position(tmp_path):
    table = read(tmp_path, CLEAN.partition("\n")[2])
    assert table.names == ["1", "2", "3", "4"] and len(table) == 6
    columns, other = learn(table), read(tmp_path, "1.5,1200,red\n", "other.csv", header=False)
    got = encode(columns, columns.open(other.path))
    np.testing.assert_array_equal(got, encode(columns, table)[:1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("950", "inf"), r"table.csv, line 4, column 'mass': 'inf' is infinite"),
        (CLEAN.replace("950", "1e60"), r"line 4, column 'mass': '1e60' is infinite"),
        (CLEAN.replace("4.5", "4.5cm"), r"line 5, column 'length': '4.5cm' is not a number"),
        (CLEAN.replace("950,red,", "950,"), r"table.csv, line 4: 3 cells, but 4 columns"),
        (CLEAN.replace("950,red,", "9,50,red,"), r"line 4: 5 cells, but 4 columns"),
        (CLEAN.replace("red,cat", 'red,"cat', 1), r"line 2: a quotation mark is never closed"),
        (CLEAN.replace("blue", "bl\xe5").encode("latin-1"), r"line 3: not UTF-8"),
        ("a\tb\n1,234\tx\n5,678\tx\n", r"line 2, column 'a': '1,234' could be 1234 or 1.234"),
        ("a;b\n950;x\n1.200;x\n", r"line 3, column 'a': '1.200' could be 1.2 or 1200"),
        ("a;b\n1,5;x\n2,5;x\n2.25;x\n1.234;x\n", r"line 5, column 'a': '1.234' could be"),
        (CLEAN.replace("blue", '"blue'), r"line 3: a quotation mark is not closed until line 6"),
        (CLEAN.replace("blue", '"'), r"line 3: a quotation mark is not closed until line 6"),
        (CLEAN.encode("utf-16"), r"line 1: not UTF-8"),
        (CLEAN.encode("utf-16-le"), r"line 1: not UTF-8"),
        ("on,y\n31/01/75,0\n31/01/55,1\n", r"line 3, .* either century"),
        ("dose,x,y\n" + "".join(f"{n},1,1\n" for n in range(20)), r"'dose' counts from 0 to 19"),
        ("a,a,b\n1,2,3\n4,5,6\n", r"2 columns named 'a'"),
        ("on,y\n01/02/2024,0\n01/03/2024,1\n", r"line 2, column 'on': .* day or the month first"),
        ("on,y\n" + "2024-01-31,0\n" * 5 + "2024-02-31,1\n", r"line 7, .* is not a date"),
        ("a,b\n", "no rows"),
        ("\n\n", "is empty"),
    ],
)
def test_bad_tables_are_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        learn(read(tmp_path, content))


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        (["a", "b", "c"], True),
        ([2.0, 4.0, 2.0], True),
        ([0.0, 1.0, 2.0], True),
        ([3.0, 5.0, 6.0, 7.0], False),
        ([0.0, 0.5, 1.0], False),
        (np.arange(200) % 100, True),
        (np.arange(200) * 7, False),
        (np.eye(3), True),
        ([[0.5, 1.0], [2.0, 0.0]], False),
    ],
)
def test_targets_decide_the_task(targets, classes):
    assert (
        data.are_classes(data.Examples("", np.ones((len(targets), 1)), np.array(targets)))
        == classes
    )


def test_arrow_and_python_cut_random_text_into_the_same_cells(tmp_path):
    rng, compared = np.random.default_rng(0), 0
    cells = [
        "",
        " ",
        "a",
        "b",
        " 1.5 ",
        '"x,y"',
        '"p\nq"',
        '"a ""b"""',
        ' "c,d"',
        '5"',
        '"e"f',
        "é\xa0",
    ]
    for _ in range(400):
        rows = [rng.choice(cells, rng.choice([2] * 20 + [0, 1, 3])) for _ in range(4)]
        content = "\n".join(["a,b", *map(",".join, rows)]).encode()
        body = _csv._Body(_csv._Text(tmp_path, content, ","), ["a", "b"], True, 2, 2)
        if columns := body.split_evenly():
            compared += 1
            assert columns == body.split_row_by_row(), content
    assert compared > 80


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("$1,234.50", 1234.5),
        ("1.234,50 €", 1234.5),
        ("1\N{NARROW NO-BREAK SPACE}234,5", 1234.5),
        ("12,34,567", 1234567),
        ("(7.5)", -7.5),
        ("\N{MINUS SIGN}\N{FULLWIDTH DIGIT THREE}", -3),
        ("+12.5%", 0.125),
        ("1,5E3", 1500),
        ("--", np.nan),
        ("42.5-", -42.5),
        ("#DIV/0!", np.nan),
    ],
)
def test_spellings_of_numbers(tmp_path, cell, value):
    table = read(tmp_path, f"a;b\n{cell};x\n2;x\n")
    np.testing.assert_array_equal(table.numbers("a"), [value, 2])


@pytest.mark.parametrize(
    "style",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000+02:00",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %I:%M:%S%p",
    ],
)
def test_a_date_gives_its_time_and_its_place_in_the_year_week_and_day(tmp_path, style):
    times = [datetime(2019, 1, 20) + timedelta(days=40 * n, minutes=175 * n) for n in range(24)]
    rows = "".join(f"{time.strftime(style)};{n % 2}\n" for n, time in enumerate(times))
    table = read(tmp_path, f"on;y\n{rows};1\n")
    days = np.array([(time - datetime(1970, 1, 1)) / timedelta(1) for time in times])
    want = [(days - days.mean()) / days.std(), 0 * days]
    want += [wave(2 * np.pi * days / n) for n in (365.2425, 7, 1) for wave in (np.sin, np.cos)]
    features = encode(learn(table), table)
    np.testing.assert_allclose(features[:-1].T, want, atol=1e-5)
    assert features[-1].tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    np.testing.assert_allclose(encode(learn(table), {"on": times}), features[:-1], atol=1e-5)


def test_an_open_date_is_read_as_in_training(tmp_path):
    for first, kinds in [("13/01/2024", {}), ("03/01/2024", {"day_first": True})]:
        columns = learn(read(tmp_path, f"on,y\n{first},0\n05/03/2024,1\n"), **kinds)
        both = [encode(columns, {"on": on}) for on in ("01/02/2024", "2024-02-01")]
        np.testing.assert_array_equal(*both)
        with pytest.raises(ValueError, match=r"row 2, .* does not have the day first"):
            encode(columns, {"on": ["01/02/2024", "02/13/2024"]})


def unscaled(columns, tmp_path, content):
    (path := tmp_path / "other.csv").write_text(content)
    _, means, scales = zip(*columns.inputs, strict=True)
    return (encode(columns, path) * scales + means).round(3).tolist()


def test_a_short_file_keeps_the_decimal_mark_of_training(tmp_path):
    # Only the last row shows the mark.
    columns = learn(read(tmp_path, "a;b;y\n" + "1.200;1;0\n950;2;1\n" * 150 + "900;2,5;0\n"))
    assert columns.inputs[0].mean == pytest.approx((2150 * 150 + 900) / 301)
    assert unscaled(columns, tmp_path, "a;b\n1.234;1,250\n") == [[1234, 1.25]]
    assert unscaled(columns, tmp_path, "a,b\n1.234,2\n") == [[1.234, 2]]
    with pytest.raises(ValueError, match=r"could be 1\.234 or 1234"):
        unscaled(columns, tmp_path, "a\tb\n1.234\t2\n")
    assert read(tmp_path, "a;b\n1.200;x\n", decimals={"": ","}).numbers("a") == 1200


def test_files_too_small_to_show_their_layout(tmp_path):
    columns = learn(read(tmp_path, "home town,y\n" + "New York,0\nSan Jose,1\n" * 2))
    assert unscaled(columns, tmp_path, "home town\nSan Jose\n") == [[0, 1]]
    with pytest.raises(ValueError, match="needs a header that names columns: y, home town"):
        unscaled(columns, tmp_path, "1,2\n")
    columns = learn(read(tmp_path, "1,2,0\n3,6,1\n"))
    assert unscaled(columns, tmp_path, "5,\n") == [[5, 4]]


def test_a_column_without_a_name_is_kept_and_a_quoted_line_break_is_text(tmp_path):
    table = read(tmp_path, ',a,,b,,c,y\n0,1,2,"p,\n""q""",,5,0\n1,3,4,r,,6,1\n')
    assert table.names == ["a", "column 3", "b", "c", "y"]
    assert table.columns[2].to_pylist() == ['p,\n"q"', "r"]


def test_leading_zeros_make_a_code(tmp_path):
    table = read(tmp_path, "zip,n,y\n" + "01234,0,1\n90210,10,0\n" * 2)
    assert learn(table).describe() == ["numbers: n", "categories: zip (2)"]
    assert unscaled(learn(table), tmp_path, "zip,n\n1234,0\n") == [[1, 0, 0]]


def test_identifiers_are_not_learnt_from(tmp_path):
    rows = [f"{n * 7919 % 1000},{n + 500},{n % 3},{1990 + n},{n * n},{n // 15}" for n in range(30)]
    table = read(tmp_path, "\n".join(["CustomerID,no,shop_id,year,paid,y", *rows]))
    assert learn(table).describe() == [
        "numbers: year, paid",
        "categories: shop_id (3)",
        "left out, as identifiers or because no value repeats: CustomerID, no",
    ]
    assert learn(table, numbers=["no"]).describe()[0] == "numbers: no, year, paid"
    rows = [f"{18 + n},{1500 + n},{1990 + n},{99 - n},{n}.5,0" for n in range(30)]
    table = read(tmp_path, "\n".join(["Age (years),year,built,Row,depth,y", *rows]))
    assert learn(table).describe()[0] == "numbers: Age (years), year, built, depth"


def test_numbers_that_are_taken_as_text_are_pointed_out(tmp_path, caplog):
    learn(read(tmp_path, CLEAN.replace("950", "unknown").replace("1010", "unknown")))
    assert "column 'mass' mixes numbers with words" in caplog.text


def test_rows_without_a_target_are_counted_aloud(tmp_path, caplog):
    table = read(tmp_path, CLEAN.replace("red,cat", "red,NA").replace("2300", "inf"))
    kept, _ = data.labelled_rows(table, "kind")
    assert "left out 2 of 6 rows, which have no 'kind'" in caplog.text
    with pytest.raises(ValueError, match="line 6"):
        kept.numbers("mass")


def test_typed_columns_give_what_their_text_does(tmp_path):
    table = read(
        tmp_path, "n,zip,on,y\n1.234,01234,True,0\n,01234,False,1\n3,9,True,1\n4,9,False,0"
    )
    columns = learn(table, text=["zip"])
    typed = {"n": [1.234, None, 3, 4], "zip": [1234, 1234, 9, 9], "on": [True, False] * 2}
    arrow = pa.table(typed)
    pyarrow.parquet.write_table(arrow, tmp_path / "table.parquet")
    mixed = typed | {"n": ["1.234", np.nan, 3, 4]}
    for source in (typed, mixed, arrow, arrow.to_pylist(), tmp_path / "table.parquet"):
        np.testing.assert_array_equal(encode(columns, source), encode(columns, table))
