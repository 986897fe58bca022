"""Finding a table's texts and targets, and packing texts into rows."""

import numpy as np
import pytest

from functional_nn import data
from functional_nn.data.batches._packing import PackedSource, Packing, Tokens
from functional_nn.data.tables._frames import table_from
from functional_nn.data.tables._sentences import Sentences

SENTENCES = [f"this is what reviewer {name} thought of it" for name in "abcdefgh"]
MOODS = ["good", "bad"] * 4


def find(columns, text=None, target=None, task="auto"):
    table = table_from(columns)
    return table, Sentences.find(table, text, target, task, None)


@pytest.mark.parametrize(
    ("columns", "texts"),
    [
        ({"mood": MOODS, "review": SENTENCES}, ["review"]),
        ({"id": range(8), "a": SENTENCES, "b": SENTENCES[::-1], "mood": MOODS}, ["a", "b"]),
        (
            {"day": [f"4 May 2020 at 10:0{n}" for n in range(8)], "t": SENTENCES, "mood": MOODS},
            ["t"],
        ),
        ({"shop": ["the shop on the corner"] * 8, "t": SENTENCES, "mood": MOODS}, ["t"]),
        ({"评论": [f"这部电影很好看{n}" for n in range(8)], "mood": MOODS}, ["评论"]),
        ({"name": [f"surname{letter}" for letter in "abcdefgh"], "mood": MOODS}, ["name"]),
    ],
)
def test_the_text_and_target_are_found(columns, texts):
    found = find(columns)[1]
    assert (found.texts, found.targets) == (texts, ["mood"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": range(8), "mood": MOODS}, "no column of text among a"),
        (dict.fromkeys("abc", SENTENCES) | {"mood": MOODS}, r"text in a, b, c.*data.text=\[a,b\]"),
    ],
)
def test_no_text_or_too_much_is_an_error(columns, message):
    with pytest.raises(ValueError, match=message):
        find(columns, target="mood")


@pytest.mark.parametrize(
    ("columns", "task", "names", "want"),
    [
        (
            {"y": ["a;b", "a", "", "b; a", "b"]},
            "auto",
            "ab",
            [[1, 1], [1, 0], [0, 0], [1, 1], [0, 1]],
        ),
        (
            {"y": ["['xyz', 'uvw']", "[]", "Xyz"]},
            "multilabel",
            ["uvw", "xyz"],
            [[1, 1], [0, 0], [0, 1]],
        ),
        ({"a": ["yes", "no"], "b": [0, 1]}, "auto", "ab", [[1, 0], [0, 1]]),
        ({"a": [0.5, 2], "b": [0, 1]}, "auto", None, [[0.5, 0], [2, 1]]),
        ({"y": ["Lee, Ann", "Roy, Bo"]}, "auto", ["Lee, Ann", "Roy, Bo"], [0, 1]),
    ],
)
def test_targets_are_labels_numbers_or_classes(columns, task, names, want):
    table, found = find({"t": SENTENCES[: len(want)]} | columns, "t", list(columns), task)
    _, examples = found.labelled(table, task)
    assert examples.class_names == (names and list(names)) and examples.y.tolist() == want


def test_a_label_that_training_never_had_is_named():
    table, found = find({"t": SENTENCES[:2], "y": ["a", "a|c"]}, task="multilabel")
    with pytest.raises(ValueError, match=r"row 2.*label 'c'.*training: a, b"):
        found.labelled(table, "multilabel", ["a", "b"])


def test_texts_to_predict_on_come_from_strings_files_and_frames(tmp_path):
    found = find({"review": SENTENCES, "mood": MOODS})[1]
    (tmp_path / "lines.txt").write_text("one, two\n\nthree\n")
    (tmp_path / "new.csv").write_text("id,Review\n1,four\n")
    inputs = [
        "see notes.txt",
        tmp_path / "lines.txt",
        str(tmp_path / "new.csv"),
        {"review": "five"},
    ]
    want = ["see notes.txt", "one, two", "", "three", "four", "five", "six"]
    assert found.gather([*inputs, np.array(["six"])]) == want
    with pytest.raises(FileNotFoundError):
        found.gather([str(tmp_path / "mistyped.csv")])
    with pytest.raises(ValueError, match="takes strings, but was given None"):
        found.gather([["one", None]])


def test_packed_rows_hold_every_text_once_with_little_padding():
    lengths = np.random.default_rng(0).gamma(4, 6, 500).astype(int) + 3
    texts = [Tokens(np.full(n, index), np.arange(n) % 2) for index, n in enumerate(lengths)]
    source = PackedSource(texts, Packing.suiting(texts), np.arange(500) * 10)
    batch = data.Slot(np.arange(len(source)), len(source), 0, None).load(source)
    assert (batch["texts"] < 0).mean() < 0.03 and source.examples == 500
    assert source.by_example(batch["y"]).tolist() == list(range(0, 5000, 10))
    for row, place in np.argwhere(batch["present"]):
        own, index = batch["texts"][row] == place, batch["y"][row, place] // 10
        assert batch["ids"][row, own].tolist() == [index] * lengths[index]
        assert batch["positions"][row, own].tolist() == list(range(lengths[index]))
        assert batch["types"][row, own].tolist() == texts[index].types.tolist()
