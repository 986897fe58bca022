"""Fine-tuning a text encoder on the sentences in a table."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jax import Array

from functional_nn import data, ops
from functional_nn._progress import log
from functional_nn.data import Source, Splits
from functional_nn.data.batches._packing import PackedSource, Packing, Tokens
from functional_nn.data.tables._sentences import Sentences, Text
from functional_nn.models.pretrained._checkpoint import Checkpoint
from functional_nn.models.pretrained._designs import EncoderDesign, encoder_design
from functional_nn.models.pretrained._inputs import parse_tokenizer, read_tokenizer
from functional_nn.models.pretrained._load import MINILM
from functional_nn.training.tasks._batches import predict_over
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Embedded, Task
from functional_nn.training.tasks.arrays._data import LabelledData
from functional_nn.training.tasks.arrays._table_data import report_shared
from functional_nn.training.tasks.finetuning._network import (
    Batch,
    FineTuned,
    FineTuning,
    with_features,
)
from functional_nn.training.tasks.heads._head import Judged
from functional_nn.training.tasks.heads._supervised import AnyHead, Supervised
from functional_nn.training.tasks.sequences._sequences import any_length

_TEXTS_A_CALL = 4096  # The tokeniser's results are large until they are arrays.
_PREDICTED_TOKENS = 2048
_Names = str | int | tuple[str | int, ...] | None


class TextTask(Supervised, frozen=True, tag="texts"):
    """A head on an encoder's vector for each text.

    Attributes:
        tokenizer: The contents of ``tokenizer.json``, which cuts and pads as the run does.
        words: The tokens of the training texts: the only ones whose vectors have a gradient.
    """

    head: AnyHead
    columns: Sentences
    design: EncoderDesign
    words: list[int]
    tokenizer: bytes = b""

    files: ClassVar[dict[str, str]] = {"tokenizer": "tokenizer.json"}
    input_names: ClassVar[tuple[str, ...]] = ("input_ids", "attention_mask", "token_type_ids")

    def describe(self) -> str:
        return self.head.describe(f" of {', '.join(map(repr, self.columns.targets))}")

    def details(self) -> list[str]:
        return [self.columns.describe(), *self.head.details()]

    def logits(self, model: FineTuned, batch: Batch) -> Array:
        features = batch["features"] if "features" in batch else _features(model, batch)
        return model.decide(features.reshape(-1, features.shape[-1]))

    def measure(self, model: Any, batch: Batch, *, training: bool) -> dict[str, Any]:
        if "features" in batch:
            return Supervised.measure(self, model, batch, training=training)
        present, y = batch["present"], batch["y"]
        by_text = {**batch, "y": y.reshape(-1, *y.shape[2:])}
        measures = Supervised.measure(self, model, by_text, training=training)
        measures = jax.tree.map(lambda x: x.reshape(*present.shape, *x.shape[1:]), measures)
        return {
            name: x if isinstance(x, Judged) else (jnp.where(present, x, 0).sum(1), present.sum(1))
            for name, x in measures.items()
        }

    def precompute(self, model: Any, splits: Splits, precision: str) -> Splits:
        return with_features(_features, model, splits, precision)

    def read(self, *inputs: Any) -> Source:
        if len(inputs) != 1:
            raise ValueError(f"Give one table to evaluate on, not {len(inputs)}.")
        columns, labels = self.columns, getattr(self.head, "names", None)
        table, labelled = columns.labelled(columns.layout.open(*inputs), self.problem, labels)
        texts = _tokenized(self._tokenizer, columns.texts_in(table), labelled.origin)
        return PackedSource(texts, Packing.suiting(texts), self.targets(labelled))

    def open_table(self, source: Any) -> data.Table:
        return self.columns.layout.open(source)

    def predict(self, model: Any, *inputs: Any) -> Any:
        return self.head.predictions(self._apply(self._estimates, model, inputs), [])

    def embed(self, model: Any, *inputs: Any) -> Embedded:
        return Embedded(self._apply(_embeddings, model, inputs), [])

    def forward(self, model: Any, *inputs: Array) -> Array:
        return self.head.exported(model(*inputs))

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (any_length(batch, "time"),) * 3

    def example_inputs(self, count: int) -> list[np.ndarray]:
        rng, length = np.random.default_rng(count), min(count + 4, self.design.max_length)
        mask = np.arange(length) < rng.integers(1, length + 1, (count, 1))
        return [x.astype(np.int32) for x in (rng.choice(self.words, mask.shape), mask, 0 * mask)]

    def export_notes(self) -> dict[str, Any]:
        return {"max_length": self._tokenizer.truncation["max_length"]} | self.head.export_notes()

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = parse_tokenizer(self.tokenizer, "The run")
        tokenizer.no_padding()
        return tokenizer

    def _estimates(self, model: FineTuned, batch: Batch) -> Array:
        return self.head.estimates(self.logits(model, batch)).reshape(*batch["present"].shape, -1)

    def _apply(self, function: Any, model: FineTuned, inputs: Sequence[Any]) -> np.ndarray:
        texts = _tokenized(self._tokenizer, self.columns.gather(inputs), "The input")
        packing = Packing.suiting(texts)._replace(density=1)  # So that a batch's size is in rows.
        rows = max(1, _PREDICTED_TOKENS // packing.width)
        return predict_over(jit_model(function, model), PackedSource(texts, packing), rows)


def _features(model: FineTuned, batch: Batch) -> Array:
    tokens = (batch[name] for name in ("ids", "positions", "types", "texts"))
    return model.network.packed_features(*tokens, batch["present"].shape[1])


def _embeddings(model: FineTuned, batch: Batch) -> Array:
    return model.network.as_embedding(_features(model, batch))


def _tokenized(tokenizer: Any, texts: Sequence[Text], origin: str) -> list[Tokens]:
    tokens, cut = [], 0
    for start in range(0, len(texts), _TEXTS_A_CALL):
        for encoded in tokenizer.encode_batch_fast(texts[start : start + _TEXTS_A_CALL]):
            tokens.append(
                Tokens(np.array(encoded.ids, np.int32), np.array(encoded.type_ids, np.int8))
            )
            cut += bool(encoded.overflowing)
    if cut:
        log.warning(
            f"{origin}: cut {cut:,} of {len(texts):,} texts to their first "
            f"{tokenizer.truncation['max_length']} tokens."
        )
    return tokens


class SentenceData(LabelledData, frozen=True, tag="sentences"):
    """A table with a column of text, or two, and their targets."""

    text: _Names = None
    target: _Names = None
    text_columns: tuple[str | int, ...] = ()
    separator: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    max_length: Annotated[int, msgspec.Meta(ge=8)] | None = None
    header: bool | None = None
    sheet: str | None = None

    def prepare(
        self, seed: int, saved: Any = None, source: str = "", frames: dict[str, Any] | None = None
    ) -> tuple[TextTask, Splits]:
        if not (saved or source):
            raise ValueError('data.kind = "sentences" needs model.kind = "pretrained_encoder".')
        given = {"train": self.path} | self.held_out_paths() | (frames or {})
        if (first := given.pop("train")) is None:
            raise ValueError("Give the table to train on: data.path=FILE data.target=COLUMN")
        columns, table = self._open(first, saved)
        tables, labelled, problem = {}, {}, saved.problem if saved else self.task
        tables["train"], labelled["train"] = columns.labelled(table, problem)
        pool = labelled["train"]
        problem = self._problem(columns, pool, saved)
        labels = data.class_names([pool]) if problem == "classification" else pool.class_names
        for split, each in given.items():
            other = columns.layout.open(each)
            tables[split], labelled[split] = columns.labelled(other, problem, labels)
        cells = {split: columns.texts_in(part) for split, part in tables.items()}
        keys = {split: np.array(list(map(hash, part))) for split, part in cells.items()}
        cutter = partial(data.split_rows, groups=data.copy_groups(keys["train"], pool.y))
        rows = self.divide(labelled, problem, seed, saved, cutter)
        for split in () if saved else given:
            are_shared = np.isin(keys[split], keys["train"][rows["train"][1]])
            report_shared(are_shared, tables[split].path, split)
        task = saved or self._new_task(columns, self.new_head(problem, rows), Checkpoint(source))
        tokens = {
            split: _tokenized(task._tokenizer, part, str(tables[split].path))
            for split, part in cells.items()
        }
        texts = {
            split: [tokens.get(split, tokens["train"])[row] for row in own.tolist()]
            for split, (_, own) in rows.items()
        }
        if not saved:
            words = np.unique(np.concatenate([text.ids for text in texts["train"]]))
            task = msgspec.structs.replace(task, words=words.tolist())
        packing = Packing.suiting([text for part in texts.values() for text in part])
        sources = {
            split: PackedSource(texts[split], packing, task.targets(examples)[own])
            for split, (examples, own) in rows.items()
        }
        return task, Splits(**sources)

    def _open(self, source: Any, saved: Any) -> tuple[Sentences, data.Table]:
        if isinstance(source, Path):
            table = data.read_table(source, header=self.header, sheet=self.sheet)
        else:
            table = data.read_frame(source, {})
        if saved:
            return saved.columns, table
        said = self.text, self.target, self.task, self.separator, self.text_columns
        return Sentences.find(table, *said), table

    def _problem(self, columns: Sentences, pool: data.Examples, saved: Any) -> str:
        possible = ["classification", "regression"]
        if columns.separator or columns.targets[1:]:
            possible = ["multilabel" if pool.class_names else "regression"]
        if self.task not in ("auto", *possible):
            raise ValueError(
                f"data.task = {self.task!r} does not suit {data.listing(columns.targets)}, which "
                f"can be learnt by {' or '.join(possible)}."
            )
        return self.problem(pool, saved) if possible[1:] else possible[0]

    def _new_task(self, columns: Sentences, head: AnyHead, checkpoint: Checkpoint) -> TextTask:
        design, tokenizer = encoder_design(checkpoint), read_tokenizer(checkpoint)
        if self.max_length:
            if self.max_length > design.max_length:
                raise ValueError(
                    f"data.max_length = {self.max_length}, but {checkpoint.source} has positions "
                    f"for only {design.max_length} tokens."
                )
            tokenizer.enable_truncation(self.max_length)
        return TextTask(head, columns, design, [], tokenizer.to_str().encode())


class _AdjustedWords(nnx.Module):
    """A frozen table of word vectors, plus a learnt change to the rows of ``words``.

    Adam leaves a row with no gradient as it is, so this trains what the whole table would. The
    optimizer then passes over a fraction of the rows: a third of MiniLM's, for 7,000 sentences.
    """

    def __init__(self, table: Any, words: Sequence[int]) -> None:
        count, width = table.embedding.shape
        places = np.full(count, len(words), np.int32)  # The last change stays zero.
        places[list(words)] = np.arange(len(words))
        self.table, self.places = table, nnx.Variable(jnp.asarray(places))
        self.changes = nnx.Param(jnp.zeros((len(words) + 1, width)))

    def __call__(self, ids: Array) -> Array:
        places = self.places[...].take(ids, mode="clip")
        return self.table(ids) + ops.embedding(self.changes[...], places)


class EncoderConfig(FineTuning, frozen=True, tag="pretrained_encoder"):
    """The text encoder in ``source``, with a new head."""

    tasks: ClassVar[tuple[type[Task], ...]] = (TextTask,)
    reads: ClassVar[type] = SentenceData

    source: str = MINILM

    def build(self, task: TextTask, rngs: nnx.Rngs) -> FineTuned:
        model = FineTuning.build(self, task, rngs)
        if self.train_blocks == "all":
            model.network.words = _AdjustedWords(model.network.words, task.words)
        return model

    def start(self, model: FineTuned) -> None:
        words = model.network.words
        model.network.words = getattr(words, "table", words)  # As the checkpoint has it.
        FineTuning.start(self, model)
        model.network.words = words

    def frozen(self, model: FineTuned) -> list[str]:
        return [*FineTuning.frozen(self, model)] or ["network.words.table"]
