"""Text, tree and parallel readers, vocabularies and bucketing. Nothing here compiles."""

import gzip
from itertools import combinations

import numpy as np
import pytest

from functional_nn.data import parse_trees, plan_epoch, read_parallel
from functional_nn.data.batches._bucketing import BucketedSource, choose_widths
from functional_nn.data.text._characters import TextWindows
from functional_nn.data.text._parallel import (
    MAX_SUBWORDS,
    SentenceSource,
    as_sentences,
    find_parallel,
)
from functional_nn.data.text._trees import TreeSource, learn_words, list_classes
from functional_nn.data.text._vocabulary import NO_LABEL, Subwords, Vocabulary


@pytest.mark.parametrize("seed", range(20))
def test_chosen_widths_pad_no_more_than_any_others(seed):
    rng = np.random.default_rng(seed)
    lengths, count = rng.integers(1, 12, rng.integers(1, 30)), int(rng.integers(1, 5))

    def area(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    others = [(*some, lengths.max()) for some in combinations(range(1, 12), count - 1)]
    widths = choose_widths(lengths, count)
    assert len(widths) <= count
    assert (np.diff(widths) > 0).all()
    assert area(widths) == min(map(area, others))


@pytest.mark.parametrize("size", [0, 1, 2, 8, 9, 10, 100])
def test_evaluation_windows_score_every_symbol_but_the_first_once(size):
    source = TextWindows(np.arange(size), 4, join=2)
    batch = source.load(np.arange(len(source)), 0, None)
    scored = batch["targets"] != NO_LABEL
    assert batch["targets"][scored].tolist() == list(range(1, size))
    assert batch["inputs"][scored].tolist() == list(range(size - 1))


def test_training_windows_are_whole_and_start_anywhere():
    source = TextWindows(np.arange(50), 8)
    rows = np.tile(np.arange(len(source)), 100)
    batch = source.load(rows, 0, np.random.default_rng(0).integers(2**63, size=len(rows)))
    np.testing.assert_array_equal(batch["targets"], batch["inputs"] + 1)
    assert set(batch["inputs"][:, 0]) == set(range(42))


@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [
        ([], set()),
        ([3, 40, 17], {(4, 48)}),
        ([*range(1, 60)] * 10, {(32, 64)}),
        ([9] * 5000 + [20] * 40 + [1000], {(32, 16), (2, 1024)}),
    ],
)
def test_prediction_takes_each_example_once_in_few_shapes(lengths, shapes):
    class Lengths(BucketedSource):
        load = None

    slots = Lengths(lengths, None).plan_prediction(32)
    rows = [row for slot in slots for row in slot.rows]
    assert sorted(rows) == list(range(len(lengths)))
    assert [lengths[row] for row in rows] == sorted(lengths)
    assert all(len(s.rows) <= s.size and lengths[s.rows[-1]] <= s.bucket for s in slots)
    assert {(slot.size, slot.bucket) for slot in slots} == shapes


def test_a_sentence_takes_the_form_of_a_lower_cased_and_tokenised_corpus():
    want = "ein hund ( 1,5 m ) rennt , z.b. um 9:30 &quot; ... so &apos;s ."
    for text in "Ein Hund (1,5 m) rennt, z.B. um 9:30 &quot; ... so &apos;s.", want:
        (sentence,) = as_sentences([text], "text")
        assert sentence.conformed(lower=True, tokenize=True).text == want
        assert sentence.conformed(lower=False, tokenize=False) == sentence


def test_rare_and_unseen_symbols_are_unknown():
    vocabulary = Vocabulary.learn("abracadabra", min_count=2)
    assert vocabulary.encode("barcz").tolist() == [2, 1, 3, 0, 0]
    assert vocabulary.decode([3, 1]) == ["r", "a"]


def written(tree, node=-1):
    if tree.words[node]:
        return f"({tree.labels[node]} {tree.words[node]})"
    children = written(tree, tree.left[node]), written(tree, tree.right[node])
    return f"({tree.labels[node]} {' '.join(children)})"


def random_tree(rng, leaves):
    if leaves == 1:
        return f"({rng.integers(3)} w{rng.integers(9)})"
    split = rng.integers(1, leaves)
    return f"({rng.integers(3)} {random_tree(rng, split)} {random_tree(rng, leaves - split)})"


def test_random_trees_are_read_back_and_batched_in_few_shapes():
    rng = np.random.default_rng(0)
    lines = [random_tree(rng, rng.integers(1, 40)) for _ in range(100)]
    trees = parse_trees("\n".join(lines), "trees")
    assert [written(tree) for tree in trees] == lines

    words, classes = learn_words(trees, 1), list_classes(trees)
    source = TreeSource(trees, Vocabulary(words), classes, buckets=3)
    slots = plan_epoch(source, 8, rng)
    assert len({slot.load(source)["words"].shape for slot in slots}) == 3
    for slot in slots:
        batch = slot.load(source)
        for place, row in enumerate(slot.rows):
            assert classes[batch["labels"][place, batch["root"][place]]] == lines[row][1]
            assert (batch["labels"][place] != NO_LABEL).sum() == lines[row].count("(")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n \n(1\t(2 a)(3 b) )  \n\n", "(1 (2 a) (3 b))"),
        ("( (S\n  (NP (N a))\n  (V b)))", "(S (NP a) (V b))"),
        ("(1 a b c)", "(1 (_ (_ a) (_ b)) (_ c))"),
        ("(1 (2 8\xa01/2) (_ b))", "(1 (2 8\xa01/2) (_ b))"),
    ],
)
def test_trees_as_people_write_them(text, expected):
    assert [written(tree) for tree in parse_trees(text, "trees")] == [expected]


def test_a_deep_tree_needs_no_recursion():
    (tree,) = parse_trees("(1 a " * 5000 + "b" + ")" * 5000, "trees")
    assert len(tree.words) == 10001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(1 a)\n(1 (2 a) (2 b)\n(1 b))", "f, line 2: the tree lacks 1 closing"),
        ("(1 a)\n(1 a))", r"f, line 2: '\)' is outside"),
        ("My trees\n(1 a)", "f, line 1: 'My' is outside"),
        ("(1 (a) (2 b))", "f, line 1: the node labelled 'a' has no word"),
        (" \n", "f holds no trees"),
        ("(1 a)\n\n((good film) !)", "f, line 3: the label 'good' is not among"),
    ],
)
def test_bad_trees_are_refused_by_line(text, message):
    with pytest.raises(ValueError, match=message):
        TreeSource(parse_trees(text, "f"), Vocabulary([]), ["1", "2"])


def write_pair(folder, source, target):
    (folder / "a.de").write_bytes(source.encode())
    (folder / "a.en.gz").write_bytes(gzip.compress(target.encode()))
    return find_parallel(folder / "a", "de", "en")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("ein Hund\nzwei\n", "a dog\ntwo"),
        ("\ufeffein Hund\r\nzwei\r\n\r\n", "a dog\ntwo\n"),
        ("\n ein\tHund \n\nzwei\n", "\na\u2028dog\n \ntwo\n"),
    ],
)
def test_parallel_text_as_people_save_it(tmp_path, source, target):
    paths = write_pair(tmp_path, source, target)
    pairs = [(one.text, other.text) for one, other in read_parallel(*paths)]
    assert pairs == [("ein Hund", "a dog"), ("zwei", "two")]
    assert find_parallel(paths[1], "de", "en") == paths


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "a\nb\n", r"has 3 lines.*has 2.*a\.de, line 3 has no partner"),
        ("a\nb\n", "a\n\nb\n", r"a\.en\.gz, line 2 is blank"),
        ("\n", "", "hold no sentences"),
    ],
)
def test_misaligned_files_are_refused_by_line(tmp_path, source, target, message):
    with pytest.raises(ValueError, match=message):
        read_parallel(*write_pair(tmp_path, source, target))


def test_subwords_spell_the_text_unchanged_and_lengths_are_limited():
    pytest.importorskip("sentencepiece")
    lines = ["Größe ½ \ufb01n &apos;s", "犬 が 走る"]
    subwords = Subwords(Subwords.learn(lines, 1000).model)
    batch = SentenceSource(subwords, source=as_sentences(lines, "f")).load(np.arange(2), 32, None)
    assert [subwords.decode(row) for row in batch["source"]] == lines
    assert (batch["source"] == Subwords.END).sum(1).tolist() == [1, 1]
    with pytest.raises(ValueError, match=f"f, line 2 has .* limit is {MAX_SUBWORDS}"):
        SentenceSource(subwords, source=as_sentences(["犬", "犬 " * MAX_SUBWORDS], "f"))
    with pytest.raises(ValueError, match="Cannot learn 6 subwords"):
        Subwords.learn(lines, 6)


def test_lines_are_those_that_wc_counts(tmp_path):
    (tmp_path / "c.en").write_bytes(b"red \rdog\r\nbig cat\n")
    (tmp_path / "c.de").write_bytes("roter Hund\ngroße\r\r\r Katze\n".encode("cp1252"))
    pairs = read_parallel(tmp_path / "c.en", tmp_path / "c.de")
    want = [("red dog", "roter Hund"), ("big cat", "große Katze")]
    assert [(source.text, target.text) for source, target in pairs] == want


@pytest.mark.parametrize("mark", ["", "\N{LOWER ONE EIGHTH BLOCK}"])
def test_subwords_are_those_that_sentencepiece_gives_for_whole_sentences(mark):
    sentencepiece, rng = pytest.importorskip("sentencepiece"), np.random.default_rng(0)
    lines = ["".join(rng.choice([*"aabé.  ", mark], rng.integers(25))) for _ in range(300)]
    subwords = Subwords.learn(lines, 60)
    whole = sentencepiece.SentencePieceProcessor(model_proto=subwords.model)
    for some in (lines, ["x y", "axx yb", " "], [""], []):
        assert [x.tolist() for x in subwords.encode(some)] == whole.encode(some, add_eos=True)
