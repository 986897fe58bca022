"""Tables as people save them give the clean file's result, or an error that names the line."""

import gzip

import numpy as np
import pytest

from functional_nn import data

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


def learn(table, rows=None):
    rows = np.arange(len(table)) if rows is None else rows
    return data.Columns.learn(table, rows, table.names[:-1], [], table.names[-1])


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
    "repeated header": CLEAN.replace("4.5", "length,mass,colour,kind\n4.5"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_result(tmp_path, name):
    clean, table = read(tmp_path, CLEAN, "clean.csv"), read(tmp_path, SAVED_AS[name])
    want = learn(clean).encode(clean)
    np.testing.assert_array_equal(learn(table).encode(table), want)
    np.testing.assert_array_equal(learn(clean).encode(learn(clean).open(table.path)), want)
    assert data.table_labels(table, "kind").tolist() == ["cat", "dog"] * 3


def test_features_are_scaled_by_the_training_rows_alone(tmp_path):
    table = read(tmp_path, gzip.compress(CLEAN.encode()), "table.csv.gz")
    features = learn(table, np.array([0, 1, 2, 4])).encode(table)
    length = np.array([1.5, 2.25, -3.125, 4.5, 5.75, 6.5])
    seen = length[[0, 1, 2, 4]]
    np.testing.assert_allclose(features[:, 0], (length - seen.mean()) / seen.std(), rtol=1e-6)
    assert features[1, 1] == 0 and features[:, 2].tolist() == [0, 1, 0, 0, 0, 0]
    assert features[:, 3:].tolist() == [[0, 1], [1, 0], [0, 1], [0, 0], [1, 0], [0, 1]]


def test_a_large_offset_loses_no_digits(tmp_path):
    table = read(tmp_path, "time,y\n1700000000001,0\n1700000000003,1\n")
    assert learn(table).encode(table).ravel().tolist() == [-1, 1]


def test_columns_match_by_name_in_any_order(tmp_path):
    table = read(tmp_path, CLEAN)
    columns, want = learn(table), learn(table).encode(table)[:1]
    other = read(tmp_path, "Colour;note;MASS;length\nred;x;1200;1,5\n", "other.csv")
    np.testing.assert_array_equal(columns.encode(columns.open(other.path)), want)
    given = {"colour": ["red"], "mass": [1200], "length": [1.5]}
    np.testing.assert_array_equal(columns.encode(columns.open(given)), want)
    with pytest.raises(ValueError, match="no column 'mass'"):
        columns.encode(columns.open({"colour": ["red"], "length": [1.5]}))


def test_a_table_without_a_header_keeps_its_first_row_and_matches_by_position(tmp_path):
    table = read(tmp_path, CLEAN.partition("\n")[2])
    assert table.names == ["1", "2", "3", "4"] and len(table) == 6
    columns, other = learn(table), read(tmp_path, "1.5,1200,red\n", "other.csv", header=False)
    got = columns.encode(columns.open(other.path))
    np.testing.assert_array_equal(got, columns.encode(table)[:1])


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
        ("a,a,b\n1,2,3\n4,5,6\n", r"2 columns named 'a'"),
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
    assert data.are_classes(np.array(targets)) == classes
