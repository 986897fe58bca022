"""Tables as people save them give the clean file's result, or an error that names the line."""

import csv
import gzip
import io
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from functional_nn import data
from functional_nn.data.tables._cells import category_key, category_keys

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
    "unlabelled total": CLEAN + "17.375,7210,,\n",
    "total above an average and a note": CLEAN + "Summe,7210\nMittel,1442,,\nStand: Mai, 2020\n",
    "average above a total": CLEAN + "2.9,1442,,\n17.375,7210,,\n",
    "total first": CLEAN.replace("1.5,", "17.375,7210,all,\n1.5,", 1),
    "note": CLEAN + "\nSource: our own scales\n",
    "windows-1252": CLEAN.replace("1200", "1\xa0200").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old macintosh": CLEAN.replace("\n", "\r"),
    "stray return": CLEAN.replace("950,red", "950,\rred"),
    "aligned": CLEAN.replace(",,", ",?,").replace(",", "   "),
    "aligned, then a tab": each_line(
        lambda _, line: ' {}   {} {}\t"{}"'.format(*(cell or "?" for cell in line.split(",")))
    ),
    "uneven tabs": CLEAN.replace(",,", ",?,").replace(",", "\t").replace("950", "950\t"),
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
        ("a\tb\n1,234\tx\n5,678\tx\n", r"line 2, column 'a': '1,234' could be 1234 or 1.234"),
        ("a;b\n950;x\n1.200;x\n", r"line 3, column 'a': '1.200' could be 1.2 or 1200"),
        ("a;b\n1,5;x\n2,5;x\n2.25;x\n1.234;x\n", r"line 5, column 'a': '1.234' could be"),
        (CLEAN.replace("blue", '"blue'), r"line 3: a quotation mark is not closed until line 6"),
        (CLEAN.replace("blue", '"'), r"line 3: a quotation mark is not closed until line 6"),
        (CLEAN.encode("utf-16-le"), r"is not UTF-8"),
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


def test_random_text_is_cut_as_pythons_own_reader_cuts_it(tmp_path):
    rng = np.random.default_rng(0)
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
    for _ in range(60):
        rows = [rng.choice(cells, rng.choice([2] * 20 + [0, 3])) for _ in range(4)]
        content = "\n".join(["u,v", "w,x", *map(",".join, rows), "y,z"])
        parsed = csv.reader(io.StringIO(content), skipinitialspace=True)
        want = [row for row in ([cell.strip() for cell in row] for row in parsed) if any(row)]
        if all(len(row) == 2 for row in want):
            table = read(tmp_path, content, header=True)
            assert list(map(list, zip(*map(table.texts, "uv"), strict=True))) == want[1:], content
        else:
            with pytest.raises(ValueError, match="3 cells, but 2 columns"):
                read(tmp_path, content, header=True)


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


def test_text_with_a_colon_is_no_date_and_a_clock_may_be_left_out(tmp_path):
    for cells in (["日本:1", "é x:", ":"], ["12:30", "1:05"], ["31.01.2024 18:61"]):
        assert not column(tmp_path, cells * 2)[0].holds_dates("a")
    table, _ = column(tmp_path, ["2.1.1970 6:00", "", "3.1.1970", "1.1.1970, 12:00 AM"])
    np.testing.assert_array_equal(table.dates("a", None)[0], [1.25, np.nan, 2, 0])


def test_keys_of_many_cells_are_those_of_each():
    cells = ["Red", "RED.", "a  b", "A b", "Aa", "No", "N/A", "nan", "É b", "a\tb", "x.", "", "A-"]
    for literal in (False, True):
        keys = category_keys(pa.array(cells, pa.large_string()), literal=literal)
        assert keys.to_pylist() == [category_key(cell, literal=literal) for cell in cells]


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


def test_a_long_code_is_the_same_as_text_and_as_a_float(tmp_path):
    codes = [4006381333931, 50000000000] * 2
    text = read(tmp_path, "code,y\n" + "".join(f"{code},0\n" for code in codes))
    floats = data.table_from({"code": np.float64(codes), "y": [0] * 4})
    for trained, given in ((text, floats), (floats, text)):
        assert encode(learn(trained, text=["code"]), given).tolist() == [[1, 0], [0, 1]] * 2


def test_identifiers_are_not_learnt_from(tmp_path):
    rows = [f"{n * 7919 % 1000},{n + 500},{n % 3},{1990 + n},{n * n},{n // 15}" for n in range(30)]
    table = read(tmp_path, "\n".join(["CustomerID,no,shop_id,year,paid,y", *rows]))
    assert learn(table).describe() == [
        "numbers: year, paid",
        "categories: shop_id (3)",
        "left out, as identifiers or constants, or because no value repeats: CustomerID, no",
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


def test_aligned_cells_may_hold_single_spaces(tmp_path):
    table = read(tmp_path, "Home town    Rent   y\nNew York     1,500  0\nRome         900.5  1\n")
    assert table.texts("home town") == ["New York", "Rome"]
    assert table.numbers("rent").tolist() == [1500, 900.5]


def test_windows_text_keeps_its_letters(tmp_path):
    table = read(tmp_path, "ville;prix\nBesançon;12 €\nZürich;3,5 €\n".encode("cp1252"))
    assert table.texts("ville") == ["Besançon", "Zürich"]
    assert table.numbers("prix").tolist() == [12, 3.5]


def column(tmp_path, cells, name="a", **kinds):
    lines = [f"{name}\tb\ty", *(f"{cell}\t{n % 2}.5\t0" for n, cell in enumerate(cells))]
    table = read(tmp_path, "\n".join(lines))
    return table, learn(table, **kinds)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["₹14,999.5", "₹999", "-₹5"], [14999.5, 999, -5]),
        (["R$ 12", "R$ 7.5", "R$3"], [12, 7.5, 3]),
        (["Rs.1200", "Rs. 30", "Rs 4/-"], [1200, 30, 4]),
        (["1248 CC", "998 cc", "1497"], [1248, 998, 1497]),
        (["74 bhp", "1e2 bhp", "bhp", "5 bhp", "6 bhp"], [74, 100, np.nan, 5, 6]),
        (["1 star", "2 stars", "NA"], [1, 2, np.nan]),
        (["-3°C", "21.5 °C", "0°C"], [-3, 21.5, 0]),
        (["80 m²", "64 m²", "1 200 m²"], [80, 64, 1200]),
        (["5.1 l/100km", "7 l/100km"], [5.1, 7]),
        (["5 µg", "7µg"], [5, 7]),
        (["USD 5", "USD 70"], [5, 70]),
    ],
)
def test_numbers_with_one_unit(tmp_path, cells, values):
    table, columns = column(tmp_path, cells)
    got = encode(columns, table)[:, 0] * columns.inputs[0].scale + columns.inputs[0].mean
    np.testing.assert_allclose(got, np.nan_to_num(values, nan=np.nanmean(values)), atol=1e-2)


@pytest.mark.parametrize(
    "cells",
    [
        ["city_12", "city_7"],
        ["Zone 3", "Zone 4"],
        ["A1", "A2"],
        ["9th", "11th"],
        ["1\N{EN DASH}3", "2\N{EN DASH}3"],
        ["2 kg", "500 g"],
        ["$5", "€5"],
        ["5k", "500"],
        ["2 years", "3 years", "4 years", "5 years", "10+ years"],
    ],
)
def test_names_and_mixed_units_stay_categories(tmp_path, cells):
    assert column(tmp_path, cells * 2)[1].describe()[1] == f"categories: a ({len(cells)})"


def test_new_rows_may_leave_the_unit_out_but_not_change_it(tmp_path):
    _, columns = column(tmp_path, ["1000 CC", "2000 CC"])
    assert encode(columns, {"a": ["2000cc", 1000], "b": [0, 0]})[:, 0].tolist() == [1, -1]
    with pytest.raises(ValueError, match=r"'1\.2 L' is not a number in 'cc'"):
        encode(columns, {"a": "1.2 L", "b": 0})


@pytest.mark.parametrize(
    "pair", [(0.3, 0.1 + 0.2), (0.3, float(np.float32(0.3))), (0.0, 0.1 + 0.2 - 0.3), (1e9, 1e9)]
)
def test_a_constant_but_for_rounding_changes_nothing(tmp_path, pair):
    assert column(tmp_path, pair * 3)[1].unused == ["a"]
    _, columns = column(tmp_path, [*pair * 3, ""])
    np.testing.assert_allclose(encode(columns, {"a": 77.0, "b": 1.0}), 0, atol=0.2)
    scaling = data.Scaling.learn(data.Examples("", np.array([pair * 3]).T), np.arange(6))
    assert scaling.scale[0] >= 1


def test_tiny_quantities_are_not_constants(tmp_path):
    table, columns = column(tmp_path, [1.6e-19, 3.2e-19])
    np.testing.assert_allclose(encode(columns, table)[:, 0], [-1, 1])


def test_declared_text_tells_na_from_an_empty_cell(tmp_path):
    table, columns = column(tmp_path, ["NA", "", "EU"] * 2, text=["a"])
    assert encode(columns, table)[:3, :3].tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("rows", [12, 500])
def test_totals_are_found_by_their_sums(tmp_path, rows):
    values = np.random.default_rng(0).lognormal(3, 1, (rows, 2)).round(2)

    def lines(name, block):
        return "".join(f"{name},{a:.2f},{b:.2f}\n" for a, b in np.atleast_2d(block))

    body, total = lines("shop", values), lines("合計", values.sum(axis=0))
    parts = [lines("shop", part) + lines("x", part.sum(axis=0)) for part in np.split(values, 2)]
    mean = lines("平均", values.mean(axis=0))
    for text in [body, body + total + mean, body + mean + total, "".join(parts) + total]:
        table = read(tmp_path, f"name,a,b\n{text}")
        np.testing.assert_array_equal(table.numbers("b"), values[:, 1])
    assert len(read(tmp_path, f"name,a,b\n{body}Total,20,20\n")) == rows + 1  # An oil company.


def test_chance_sums_are_not_totals():
    rng = np.random.default_rng(0)
    for rows in [4, 6, 10, 30, 100] * 6:
        counts = rng.poisson([0.1, 0.3, 1, 3, 20], (rows, 5))
        assert not len(data.find_totals(data.table_from(dict(enumerate(counts.T)))))
        tails = rng.lognormal(3, 2, (40, rows)).round()
        assert not len(data.find_totals(data.table_from(dict(enumerate(tails)))))


def test_typed_columns_keep_their_types(tmp_path):
    typed = {
        "ratio": pa.array([1.234, 2.5, None, 4.0]),
        "zip": pa.array(["10115", "20095"] * 2),
        "grade": pa.array(list("1234")).dictionary_encode().take([0, 1, 1, 0]),
        "on": pa.array([datetime(2024, 1, day, 23) for day in (2, 3, 4, 5)], pa.timestamp("ms")),
        "tags": pa.array([[1], [2], [3], [4]]),
        "region": pa.array(["NA", "EU", None, "NA"]),
    }
    pyarrow.parquet.write_table(pa.table(typed), path := tmp_path / "typed.parquet")
    table = data.read_table(path)
    assert table.column("ratio").type == pa.float64()
    assert learn(table).describe()[:3] == [
        "numbers: ratio",
        "dates: on",
        "categories: zip (2), grade (2)",
    ]
    assert labels(table, "region") == ["NA", "EU", "NA"]


def test_a_workbook_gives_the_clean_result(tmp_path):
    clean = read(tmp_path, CLEAN)
    path = Path(__file__).with_name("pets.xlsx")  # CLEAN, with a title, a blank row and a total.
    table = data.read_table(path)
    assert table.column("length").type == pa.float64()
    np.testing.assert_array_equal(encode(learn(table), table), encode(learn(clean), clean))
    assert table.place("mass", 2).endswith("row 7, column 'mass'")
    visits = data.read_table(path, sheet="Visits")
    assert visits.dates("on", None)[0].tolist() == [19724.5, 19755]
    assert visits.texts("region") == ["NA", "EU"]
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read(tmp_path, path.read_bytes()[:900], "cut.xlsx")


def workbook(tmp_path, *rows):
    """With a cover sheet before the one that holds ``rows``."""
    book = openpyxl.Workbook()
    book.active.append(["Sales, by quarter"])
    sheet = book.create_sheet("Sales")
    for row in rows:
        sheet.append(row)
    book.save(path := tmp_path / "sales.xlsx")
    return path


def test_a_header_of_two_rows_gives_one_name_to_each_column(tmp_path):
    body = [[datetime(2024, 1, n + 1), n + 0.125, n * n, 7 * n, "ab"[n % 2]] for n in range(9)]
    header = ["On", "Mass", None, "Price", "Kind"], [None, "net", "most", "most", None]
    total = ["All", 37.125, 204, 252]
    table = data.read_table(workbook(tmp_path, ["Sales"], *header, *body, total))
    assert table.names == ["On", "net", "Mass most", "Price most", "Kind"]
    assert table.numbers("net").tolist() == [row[1] for row in body]
    assert table.dates("On", None)[0].tolist() == list(range(19723, 19732))
    assert len(learn(table).open(table.path)) == 9


@pytest.mark.parametrize("kind", ["workbook", "parquet", "frame"])
def test_text_among_typed_columns_is_as_ambiguous_as_in_a_text_file(tmp_path, kind):
    def opened(cells, other="x", decimals={}):  # noqa: B006
        columns = {"a": cells, "b": [other] * len(cells), "c": [1.125, 2.5, 0.75][: len(cells)]}
        path = tmp_path / "typed.parquet"
        if kind == "frame":
            return data.read_frame(columns, decimals)
        if kind == "workbook":
            path = workbook(tmp_path, list(columns), *zip(*columns.values(), strict=True))
        else:
            pyarrow.parquet.write_table(pa.table(columns), path)
        return data.read_table(path, decimals=decimals)

    for cell in ("1.200", "1,200", "1.200 kg"):
        with pytest.raises(ValueError, match=f"column 'a': '{cell}' could be"):
            opened([cell, cell.replace("1", "2")]).numbers("a")
    assert opened(["950", "1.200"], other="2,5").numbers("a").tolist() == [950, 1200]
    assert opened(["950", "1.200"], other="2.5").numbers("a").tolist() == [950, 1.2]
    assert opened(["950", "1.200"], decimals={"": ","}).numbers("a").tolist() == [950, 1200]
    if kind != "parquet":  # A stored number is never ambiguous, and says nothing of the text.
        assert opened([1.234, 1e-12, "7"]).numbers("a").tolist() == [1.234, 1e-12, 7]
        assert opened([1.234, "1.200"], other="2,5").numbers("a").tolist() == [1.234, 1200]
        with pytest.raises(ValueError, match=r"'1\.200' could be"):
            opened([2.5, "1.200"]).numbers("a")


def test_text_in_new_rows_has_the_decimal_mark_of_training(tmp_path):
    point = learn(read(tmp_path, "a,y\n0.0,0\n2.0,1\n"))
    assert encode(point, {"a": "1.250"}) == 0.25
    comma = learn(data.read_frame({"a": ["0,0", "2,0"], "y": [0, 1]}, {}))
    assert encode(comma, {"a": "1,250"}) == 0.25 and encode(comma, {"a": "1.250"}) == 1249
    with pytest.raises(ValueError, match="could be"):
        encode(point, workbook(tmp_path, ["a"], ["1.250"]))


def test_ids_of_customers_and_rows_are_left_out():
    rng = np.random.default_rng(0)
    columns = {
        "customer_id": np.arange(600) // 20,
        "UserID": [f"u{n // 10}" for n in range(600)],
        "ticket_no": rng.integers(10**8, size=600),
        "order_id": np.arange(600) // 2,
        "shop_id": rng.integers(40, size=600),
        "paid": rng.integers(10**8, size=600),
        "y": np.zeros(600),
    }
    learnt = learn(data.table_from(columns))
    assert learnt.describe()[:2] == ["numbers: paid", "categories: shop_id (40)"]
    assert learnt.unused == ["customer_id", "UserID", "ticket_no", "order_id"]
