"""How a table's rows are labelled and split, and how a change in them is noticed."""

import numpy as np
import pytest

from functional_nn import data, training


def prepare(train, test=None, **keys):
    section = training.read_config("table_mlp", {f"data.{k}": v for k, v in keys.items()}).data
    frames = {"train": train} | ({"test": test} if test else {})
    return section.prepare(0, frames=frames)


def everything(source):
    return source.load(np.arange(len(source)), 0, None)


def first_features(task, splits):
    _, mean, scale = task.inputs.inputs[0]
    return [(everything(part)["x"][:, 0] * scale + mean).round(2).tolist() for part in splits]


def labelled(names, rows=20):
    return {"x": np.arange(rows) / 7, "y": (names * rows)[:rows]}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["<=50K", ">50K"], ["<=50K.", " >50k."]),
        (["False", "True"], ["FALSE", "TRUE"]),
        (["False", "True"], [False, True]),
        (["F", "M"], ["f", "m."]),
        (["not spam", "spam"], ["Not_Spam", "SPAM"]),
        (["1", "2"], [1.0, 2.0]),
    ],
)
def test_held_out_labels_match_in_any_spelling(ours, theirs):
    task, splits = prepare(labelled(ours), labelled(theirs, 4))
    assert task.classes == ours
    assert everything(splits.test)["y"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("theirs", [["low", "hi"], [1, 2], [0, 1]])
def test_held_out_labels_that_do_not_match_are_refused(theirs):
    with pytest.raises(ValueError, match="not one of the classes in training: high, low"):
        prepare(labelled(["low", "high"]), labelled(theirs))


def test_folders_of_one_class_may_differ_in_case():
    train = data.Examples("", np.ones((4, 1)), np.array(["cat", "Cat", "cat", "NA"]))
    assert data.class_names([train]) == ["NA", "cat"]
    assert data.class_numbers(train, ["NA", "cat"]).tolist() == [1, 1, 1, 0]


def test_na_is_a_class_in_a_column_declared_as_text(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "1,NA\n2,EU\n3,AS\n4,\n" * 5)
    for keys, classes in [({}, ["AS", "EU"]), ({"data.text_columns": ["y"]}, ["AS", "EU", "NA"])]:
        task, _ = training.read_config("table_mlp", {"data.path": path} | keys).data.prepare(0)
        assert task.classes == classes and len(task.read(path)) == 5 * len(classes)


def test_a_target_with_a_unit():
    assert prepare(labelled([f"₹{n}1,999" for n in range(1, 9)]))[0].problem == "regression"
    assert prepare(labelled(["36 months", "60 months"]))[0].classes == ["36 months", "60 months"]


def test_copies_stay_in_one_split_whatever_their_ids():
    x = np.random.default_rng(0).permutation(np.repeat(np.arange(100) + 0.5, 3))
    train, validation, test = first_features(*prepare({"id": range(300), "x": x, "y": x}))
    assert not set(train) & {*validation, *test} and not set(validation) & set(test)
    assert len(test) == 60


def test_copies_among_arrays_stay_in_one_split(tmp_path):
    x = np.tile(np.arange(50.0), 2)[:, None]
    np.savez(path := tmp_path / "set.npz", x=x, y=x[:, 0] + 0.5)
    _, splits = training.read_config("table_mlp", {"data.path": path}).data.prepare(0)
    assert not np.isin(everything(splits.test)["x"], everything(splits.train)["x"]).any()


@pytest.mark.parametrize(("different", "noise"), [(12, 0), (100, 1)])
def test_rows_that_repeat_by_nature_are_split_like_any(different, noise):
    x = np.arange(400) % different + 0.5
    y = x + noise * np.random.default_rng(0).normal(size=400)
    train, _, test = first_features(*prepare({"x": x, "y": y}))
    assert np.isin(test, train).mean() > 0.9


def test_rows_that_a_test_file_shares_with_training_are_counted(caplog):
    test = {"x": [0.0, 1 / 7, 2 / 7, 99.0], "y": ["A.", "b", "b", "a"]}
    prepare(labelled(["a", "b"]), test, validation=0)
    assert "2 of the 4 test rows are also in the training split" in caplog.text


def test_a_split_by_group():
    family = np.random.default_rng(0).integers(30, size=300)
    names = [f"{'Ff'[row % 2]}amily {each}" for row, each in enumerate(family)]
    table = {"x": family + 0.5, "family": names, "y": np.arange(300) % 2}
    task, splits = prepare(table, group_column="family")
    groups = list(map(set, first_features(task, splits)))
    assert sum(map(len, groups)) == len(set.union(*groups)) == 30
    assert abs(len(splits.test) - 60) <= 10 and task.inputs.describe() == ["numbers: x"]
    with pytest.raises(ValueError, match="3 splits need as many groups, but there are only 2"):
        prepare(table | {"family": family % 2}, group_column="family")


def test_a_split_by_time():
    day = np.random.default_rng(0).permutation(100) // 4 + 1
    table = {"x": day + 0.5, "on": [f"{each}.03.2024" for each in day], "y": np.arange(100) % 2}
    train, validation, test = first_features(*prepare(table, time_column="on", validation=0.12))
    assert max(train) < min(validation) and max(validation) < min(test)
    assert (len(validation), len(test)) == (12, 20)
    with pytest.raises(ValueError, match="row 1, column 'on' is empty"):
        prepare(table | {"on": ["", *table["on"][1:]]}, time_column="on")


def test_any_edited_cell_changes_the_fingerprint():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=3000), "c": rng.choice(list("ab"), 3000), "y": rng.random(3000)}
    task, splits = prepare(table)
    section = training.read_config("table_mlp").data
    for name, row in zip("xcy" * 4, rng.integers(3000, size=12), strict=True):
        cells = table[name].copy()
        cells[row] = "ab"[cells[row] == "a"] if name == "c" else cells[row] + 0.01
        _, edited = section.prepare(0, task, frames={"train": table | {name: cells}})
        assert not data.same_data(edited.fingerprint(), splits.fingerprint())
    _, again = section.prepare(0, task, frames={"train": table})
    assert data.same_data(again.fingerprint(), splits.fingerprint())


def test_several_labels_are_not_asked_of_one_column_of_classes():
    with pytest.raises(ValueError, match=r"one of the classes cat, dog\. Set data\.task"):
        prepare(labelled(["cat", "dog"]), task="multilabel")
