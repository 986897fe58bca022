"""Translation: training on parallel text, beam search and BLEU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from fnn_kernels.files import write_atomically
from jax import Array

from functional_nn._extras import import_extra
from functional_nn.data import Source, Splits
from functional_nn.data.text._parallel import (
    Pair,
    Sentence,
    SentenceSource,
    as_sentences,
    fetch_multi30k,
    find_parallel,
    read_parallel,
    read_sentences,
)
from functional_nn.data.text._vocabulary import Subwords
from functional_nn.models import GRUTranslator, Transformer, beam_search
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Fraction, Measure, ModelConfig, Positive, Task
from functional_nn.training.tasks.sequences._bleu import bleu
from functional_nn.training.tasks.sequences._sequences import (
    ExampleFiles,
    any_length,
    as_paths,
    check_has_data,
    map_examples,
    token_loss,
)

_HYPOTHESES = 160  # In a batch: enough to fill the matrix kernels, and few to wait for.
_MAX_BEAM = 1000
_SPARE_LENGTH = 8


class Translation(Task, frozen=True, tag="translation"):
    """Predicts each target subword. A model maps ``source, previous`` to their logits.

    Attributes:
        lower_case: Whether the sentences trained on had no capitals.
        length_ratio: A translation has at most this many times its source's subwords, and a few.
        version: Of the rules by which its corpus was cut into lines, so that it can be done again.
    """

    subword_model: bytes
    label_smoothing: float
    tokenized: bool
    beam_size: int
    lower_case: bool = False
    length_ratio: int = 2
    version: int = 2

    @cached_property
    def vocabulary(self) -> Subwords:
        return Subwords(self.subword_model)

    @property
    def outputs(self) -> int:
        return len(self.vocabulary)

    def describe(self) -> str:
        return f"Translation with {len(self.vocabulary):,} subwords"

    def source(self, pairs: list[Pair], buckets: int | None = None) -> SentenceSource:
        sources, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return SentenceSource(self.vocabulary, buckets, source=sources, target=targets)

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        target = batch["target"]
        previous = jnp.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=Subwords.START)
        smoothing = self.label_smoothing if training else 0.0
        return {
            "loss": token_loss(model(batch["source"], previous), target, Subwords.PAD, smoothing)
        }

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        assert isinstance(source, SentenceSource)
        if not hasattr(model, "start_decoding"):
            return {}
        translations = self._translate(model, source.sides["source"], self.beam_size, 1.0)
        if folder:
            write_atomically(folder / "translations.txt", "\n".join([*translations, ""]).encode())
        references = [sentence.text for sentence in source.sides["target"]]
        return {"bleu": bleu(translations, references, tokenized=self.tokenized)}

    def read(self, *paths: Path) -> Source:
        if len(paths) != 2:
            raise ValueError(
                f"A translator is evaluated on two files, not {len(paths)}: "
                "the sentences, then their translations."
            )
        return self.source([(self._as_trained(a), b) for a, b in read_parallel(*paths)])

    def predict(
        self, model: Any, *inputs: Any, beam_size: int = 0, length_penalty: float = 1.0
    ) -> list[str]:
        """A translation of each line of these files, or of each string in one list.

        A ``beam_size`` of 0 means the run's own.
        """
        if not 0 <= beam_size <= _MAX_BEAM:
            raise ValueError(f"beam_size={beam_size} must be from 1 to {_MAX_BEAM}.")
        if not math.isfinite(length_penalty):
            raise ValueError(f"length_penalty={length_penalty} must be finite.")
        if paths := as_paths(inputs):
            sentences = [sentence for path in paths for sentence in read_sentences(path)]
        else:
            sentences = as_sentences(inputs[0], "the list of sentences")
        sentences = list(map(self._as_trained, sentences))
        return self._translate(model, sentences, beam_size or self.beam_size, length_penalty)

    def forward(self, model: Any, *inputs: Array) -> Array:
        return _Search(self.beam_size, self.length_ratio)(model, inputs[0], 1.0)

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (any_length(batch, "length"),)

    def export_notes(self) -> dict[str, Any]:
        return {"values": "subwords", "lower_case": self.lower_case, "tokenized": self.tokenized}

    def export_files(self) -> dict[str, bytes]:
        return {"subwords": self.subword_model}

    def _as_trained(self, sentence: Sentence) -> Sentence:
        return sentence.conformed(lower=self.lower_case, tokenize=self.tokenized)

    def _translate(
        self, model: Any, sentences: Sequence[Sentence], beam_size: int, length_penalty: float
    ) -> list[str]:
        # From the source alone, so that no reference's length can reach the search.
        filled = SentenceSource(self.vocabulary, source=[each for each in sentences if each.text])
        search = jit_model(_Search(beam_size, self.length_ratio), model)
        pieces = map_examples(
            lambda batch: search(batch["source"], np.float32(length_penalty)),
            filled,
            max(_HYPOTHESES // beam_size, 1),
            "Translating",
        )
        found = map(self.vocabulary.decode, pieces)
        return [next(found) if sentence.text else "" for sentence in sentences]


@dataclass(frozen=True)
class _Search:
    """Equal settings share their compiled programs."""

    beam_size: int
    length_ratio: int

    def __call__(self, model: Any, source: Array, length_penalty: Array | float) -> Array:
        if not hasattr(model, "start_decoding"):
            raise ValueError("To translate, a model needs start_decoding(source, max_length).")
        max_length = self._limit(source.shape[1])
        step, cache = model.start_decoding(source, max_length)
        return beam_search(
            step,
            cache,
            self._limit((source != Subwords.PAD).sum(1)),
            max_length=max_length,
            start=Subwords.START,
            end=Subwords.END,
            beam_size=self.beam_size,
            length_penalty=length_penalty,
        ).tokens

    def _limit(self, source_length: Any) -> Any:
        return self.length_ratio * source_length + _SPARE_LENGTH


def _length_ratio(pairs: SentenceSource) -> int:
    """Room for all translations but the odd misaligned one, and never less than double."""
    ratios = (pairs.lengths("target") - _SPARE_LENGTH) / pairs.lengths("source")
    return max(math.ceil(np.quantile(ratios, 0.999)), 2)


class ParallelData(ExampleFiles, frozen=True, tag="parallel"):
    """Parallel text. Each path is the stem of two files, such as ``train.de`` and ``train.en``."""

    name: Literal["multi30k"] | None = None
    source: str = "de"
    target: str = "en"
    subwords: Positive = 4000
    tokenized: bool | None = None
    label_smoothing: Fraction = 0.1
    beam_size: Annotated[int, msgspec.Meta(gt=0, le=_MAX_BEAM)] = 5

    def prepare(self, seed: int, saved: Any = None) -> tuple[Task, Splits]:
        check_has_data(self.name, self.path, "multi30k")
        import_extra("sacrebleu", "translate")  # Missed now, and not after the training.

        def read(stem: Path) -> list[Pair]:
            files = find_parallel(stem, self.source, self.target)
            return read_parallel(*files, saved.version if saved else 2)

        def named(index: int) -> list[Pair]:
            split = ("train", "val", "test_2016_flickr")[index]
            return read_parallel(
                fetch_multi30k(split, self.source), fetch_multi30k(split, self.target)
            )

        train, validation, test = self.read_splits(read, named, seed)
        task = saved or Translation(
            Subwords.learn([side.text for pair in train for side in pair], self.subwords).model,
            self.label_smoothing,
            self.path is None if self.tokenized is None else self.tokenized,
            self.beam_size,
            lower_case=all(source.text == source.text.lower() for source, _ in train),
        )
        splits = task.source(train, self.buckets), task.source(validation), task.source(test)
        ratio = _length_ratio(splits[0])
        return saved or msgspec.structs.replace(task, length_ratio=ratio), Splits(*splits)


class TransformerConfig(ModelConfig, frozen=True, tag="transformer"):
    """The arguments of :class:`Transformer`."""

    tasks: ClassVar = (Translation,)

    features: Positive = 128
    heads: Positive = 4
    inner: Positive = 512
    encoder_depth: Positive = 3
    decoder_depth: Positive = 3
    dropout: Fraction = 0.1

    def build(self, task: Translation, rngs: nnx.Rngs) -> nnx.Module:
        return Transformer(task.outputs, **msgspec.structs.asdict(self), rngs=rngs)


class GRUTranslatorConfig(ModelConfig, frozen=True, tag="gru_translator"):
    """The arguments of :class:`GRUTranslator`."""

    tasks: ClassVar = (Translation,)

    embedding: Positive = 128
    encoder_hidden: Positive = 128
    decoder_hidden: Positive = 256
    attention: Positive = 128
    dropout: Fraction = 0.1
    layer_norm: bool = False

    def build(self, task: Translation, rngs: nnx.Rngs) -> nnx.Module:
        return GRUTranslator(task.outputs, **msgspec.structs.asdict(self), rngs=rngs)
