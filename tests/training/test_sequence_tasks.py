"""Every shipped sequence config, shrunk, from generated files to predictions."""

import math

import jax
import msgspec
import numpy as np
import pytest

from functional_nn import training
from functional_nn.cli import main
from functional_nn.training.tasks.sequences._bleu import bleu

NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four"}
QUICK = {"optimizer.learning_rate": 0.02, "data.validation": 0.0, "train.eval_every": 10**6}


def train(name, folder, settings):
    return training.train(name, QUICK | settings, out=folder / "run", quiet=True)


def exported(run, folder):
    path = folder / "model.stablehlo"
    return training.export(run, path), jax.export.deserialize(bytearray(path.read_bytes()))


def printed(capsys, *arguments):
    capsys.readouterr()
    assert not main([str(each) for each in arguments])
    return capsys.readouterr().out


@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm"])
def test_character_models_learn_to_continue_a_text(cell, tmp_path, capsys, monkeypatch):
    (tmp_path / "text.txt").write_text("aäbä\n" * 400, encoding="utf-8")
    settings = {"model.hidden": 16, "model.embedding": 8, "model.depth": 1, "train.epochs": 15}
    run = train(
        f"shakespeare_{cell}",
        tmp_path,
        {"data.path": str(tmp_path / "text.txt"), "data.window": 12, **settings},
    )
    assert run.result["test"]["loss"] < 0.2  # Without memory, the least is 0.4 * log(2) = 0.28.
    assert "aäbä\n" in (run.folder / "sample.txt").read_text(encoding="utf-8")
    if cell == "gru":
        options = "--set", "length=7", "--set", "temperature=0"
        assert printed(capsys, "predict", run.folder, "\naä", *options) == "\naäbä\naäbä\n"
        long = "aäbä\n" * 60  # The prompt and the sample both cross from one piece to the next.
        assert run.predict(long, length=300, temperature=0) == long * 2
        with pytest.raises(ValueError, match="prompt has 'z'"):
            run.predict("az")
        (tmp_path / "b").write_text("aä", encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        assert run.predict("b", length=0) == "b"  # A string never opens a file.
        assert printed(capsys, "predict", run.folder, "b", "--set", "length=0") == "aä\n"


def test_the_decoder_learns_a_text_and_continues_it_past_its_window(tmp_path):
    (tmp_path / "text.txt").write_text("aäbä\n" * 400, encoding="utf-8")
    sizes = {"model.features": 16, "model.heads": 2, "model.inner": 16, "model.depth": 1}
    data = {"data.path": str(tmp_path / "text.txt"), "data.window": 12}
    run = train("shakespeare_gpt", tmp_path, data | sizes | {"train.epochs": 15})
    assert run.result["test"]["loss"] < 0.2
    assert run.predict("\naä", length=27, temperature=0) == "\n" + "aäbä\n" * 5 + "aäbä"


def test_evaluation_keeps_to_the_trained_window_unless_the_model_reads_any_length(tmp_path):
    (tmp_path / "text.txt").write_text("ab" * 500)
    settings = {"data.path": str(tmp_path / "text.txt"), "data.window": 5}
    task, splits = training.read_config("shakespeare_gpt", settings).data.prepare(0)
    batch, lengths = splits.test.load(np.arange(2), 0, None), []

    def model(symbols):
        lengths.append(symbols.shape[1])
        return 9 * np.eye(3, dtype=np.float32)[3 - symbols]  # Each letter follows the other.

    right, counted = task.measure(model, batch, training=False)["accuracy"]
    assert right.tolist() == counted.tolist() == [40, 40]
    released = msgspec.convert({"alphabet": "ab", "window": 5}, type(task))
    released.measure(model, batch, training=False)
    model.reads_any_length = True
    task.measure(model, batch, training=False)
    assert lengths == [5, 40, 40]


@pytest.mark.parametrize(
    ("reference", "translation", "matches"),
    [
        ("一只小狗在草地上跑", "一只小狗在草地上跳", 8),
        ("いぬがはしっている", "いぬがはしっていた", 8),
        ("แมวกลมมาก", "แมวกลมมาง", 8),
        ("a big dog runs on the long wet grass", "a big dog runs on the long wet sand", 8),
    ],
)
def test_bleu_counts_characters_in_scripts_without_spaces(reference, translation, matches):
    pytest.importorskip("sacrebleu")
    precisions = [(matches - n) / (matches + 1 - n) for n in range(4)]
    score = bleu([translation], [reference], tokenized=False)
    assert score == pytest.approx(100 * math.prod(precisions) ** 0.25)


def test_tree_lstm_learns_negation(tmp_path, capsys):
    lines = []
    for word, label in ("Good", 1), ("bad", 0):
        lines.append(f"({label} {word})")
        for _ in range(2):
            label = 1 - label
            lines.append(f"({label} (_ not) {lines[-1]})")
    path = tmp_path / "trees.txt"
    path.write_text("\n".join(lines * 20))
    sizes = {"model.hidden": 12, "model.embedding": 8, "model.dropout": 0.1, "data.buckets": 1}
    steps = {"train.epochs": 12, "train.batch_size": 8}
    run = train("sst_tree_lstm", tmp_path, {"data.path": str(path), **sizes, **steps})
    assert run.result["test"]["root_accuracy"] == 1
    path.write_text("(_ NOT (_ good))\n(NP good)\n(_ not (_ not bad))\n")
    assert printed(capsys, "predict", run.folder, path).split() == ["0", "1", "0"]
    about, model = exported(run, tmp_path)
    words = np.int32([[about["symbols"]["not"], about["symbols"]["good"], 0]])
    logits = model.call(words, np.int32([[-1, -1, 0]]), np.int32([[-1, -1, 1]]))
    assert [about["classes"][index] for index in logits[0, 1:].argmax(-1)] == ["1", "0"]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("multi30k_gru", {"embedding": 16, "encoder_hidden": 16, "decoder_hidden": 32}),
        ("multi30k_transformer", {"features": 32, "encoder_depth": 1, "decoder_depth": 1}),
    ],
)
@pytest.mark.slow
def test_translators_learn_to_translate(name, sizes, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    pytest.importorskip("sacrebleu")
    rng = np.random.default_rng(0)
    sentences = [rng.permutation(list(NUMBERS))[: rng.integers(3, 5)] for _ in range(400)]
    (tmp_path / "all.de").write_text("\n".join(" ".join(each) for each in sentences))
    (tmp_path / "all.en").write_text("\n".join(" ".join(map(NUMBERS.get, s)) for s in sentences))
    settings = {f"model.{key}": size for key, size in (sizes | {"dropout": 0.0}).items()}
    steps = {"train.epochs": 10, "train.batch_size": 6, "optimizer.learning_rate": 0.01}
    data = {"data.path": str(tmp_path / "all"), "data.buckets": 1}
    run = train(name, tmp_path, data | settings | steps)
    assert run.result["test"]["bleu"] > 95
    assert run.result["test"]["loss"] < math.log(1.5)
    assert len((run.folder / "translations.txt").read_text().splitlines()) == 20
    lines = ["Vier eins  DREI", "", "zwei drei eins vier"] * 10
    assert run.predict(lines) == ["four one three", "", "two three one four"] * 10
    assert training.load(run.folder).task == run.task
    if name == "multi30k_transformer":
        about, model = exported(run, tmp_path)
        subwords = sentencepiece.SentencePieceProcessor(about["subwords"])
        found = model.call(np.int32(subwords.encode(["vier eins drei"], add_eos=True)))
        assert subwords.decode(found.tolist()) == ["four one three"]


def test_a_language_that_needs_many_more_subwords_is_given_room(tmp_path):
    pytest.importorskip("sentencepiece")
    pytest.importorskip("sacrebleu")
    (tmp_path / "all.de").write_text("Ja\n" * 30)
    (tmp_path / "all.en").write_text(("yes " * 20 + "\n") * 30)
    task, _ = training.read_config("multi30k_gru", {"data.path": tmp_path / "all"}).data.prepare(0)
    assert (task.length_ratio, task.lower_case) == (7, False)  # 21 subwords fit in 7 * 2 + 8.


def test_the_end_of_a_text_is_held_out_and_teaches_the_alphabet_nothing(tmp_path):
    (tmp_path / "text.txt").write_text("a" * 40 + "b" * 47 + "c" * 3 + "d" * 10)
    config = training.read_config("shakespeare_gru", {"data.path": str(tmp_path / "text.txt")})
    task, splits = config.data.prepare(0)
    assert task.alphabet == "ab"
    assert [len(split.symbols) for split in splits] == [87, 3, 10]


def test_a_split_with_its_own_file_takes_nothing_from_training(tmp_path):
    (tmp_path / "train.txt").write_text("(0 a)\n(1 b)\n" * 10)
    (tmp_path / "test.txt").write_text("(2 c)\n" * 3)
    paths = {"data.path": str(tmp_path / "train.txt"), "data.test_path": str(tmp_path / "test.txt")}
    task, splits = training.read_config("sst_tree_lstm", paths).data.prepare(0)
    assert (task.words, task.classes) == (["a", "b"], ["0", "1", "2"])
    assert [len(split) for split in splits] == [19, 1, 3]
