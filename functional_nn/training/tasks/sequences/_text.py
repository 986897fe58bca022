"""Character-level language modelling."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import msgspec
import numpy as np
from flax import nnx
from fnn_kernels.files import write_atomically
from jax import Array

from functional_nn import kann, ops
from functional_nn._progress import track
from functional_nn.data import Source, Splits, read_text
from functional_nn.data.text._characters import TextWindows, fetch_shakespeare
from functional_nn.data.text._vocabulary import NO_LABEL, Vocabulary
from functional_nn.models import CharacterRNN, Decoder
from functional_nn.models._character_rnn import BLANK, fill_blanks
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import (
    DataConfig,
    Fraction,
    Measure,
    ModelConfig,
    Positive,
    Task,
)
from functional_nn.training.tasks.sequences._sequences import (
    any_length,
    check_has_data,
    token_accuracy,
    token_loss,
)

# Each window starts with no context, so longer ones come closer to reading the text whole.
_EVALUATION_JOIN = 8
# Text is written in pieces of one length, so that one program serves every prompt and length.
_PIECE = 256


class NextCharacter(Task, frozen=True, tag="text"):
    """Predicts each next character. A model maps ``[batch, time]`` symbols to their logits.

    Attributes:
        keeps_window: Whether evaluation keeps to the trained window, unless the model has
            ``reads_any_length = True``. Runs saved without this field gave all models longer ones.
    """

    alphabet: str
    window: int

    input_names: ClassVar[tuple[str, ...]] = ("symbols",)
    keeps_window: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.alphabet)

    @property
    def outputs(self) -> int:
        return len(self.vocabulary)

    def describe(self) -> str:
        return f"Text of {len(self.alphabet)} distinct characters, in windows"

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        inputs, targets = batch["inputs"], batch["targets"]
        if self.keeps_window and not getattr(model, "reads_any_length", False):
            logits = model(inputs.reshape(-1, self.window)).reshape(*inputs.shape, -1)
        else:
            logits = model(inputs)
        measures = {"loss": token_loss(logits, targets, NO_LABEL)}
        if not training:
            measures["accuracy"] = token_accuracy(logits, targets, NO_LABEL)
        return measures

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        if folder and hasattr(model, "step"):
            write_atomically(folder / "sample.txt", f"{self.predict(model)}\n".encode())
        return {}

    def read(self, *paths: Path) -> Source:
        return self.held_out("".join(map(read_text, paths)))

    def held_out(self, text: str) -> Source:
        """``text`` in the windows that evaluation uses."""
        return TextWindows(self.vocabulary.encode(text), self.window, join=_EVALUATION_JOIN)

    def predict(
        self, model: Any, *inputs: Any, length: int = 1000, temperature: float = 0.8, seed: int = 0
    ) -> str:
        """The prompt, which is text or the `Path` of some, and ``length`` more characters."""
        if length < 0 or not 0 <= temperature < math.inf:
            raise ValueError(f"length={length} and temperature={temperature} must be 0 or more.")
        if not hasattr(model, "step"):
            raise ValueError(
                "To sample text, a model needs initial_state(batch) and step(x, state)."
            )
        prompt = " ".join(read_text(each) if isinstance(each, Path) else each for each in inputs)
        if unknown := set(prompt) - set(self.alphabet):
            raise ValueError(f"The prompt has {min(unknown)!r}, which the training text did not.")
        opening = prompt or ("\n" if "\n" in self.alphabet else self.alphabet[0])
        symbols = _sample(model, self.vocabulary.encode(opening), length, temperature, seed)
        return prompt + "".join(self.vocabulary.decode(symbols.tolist()))

    def format(self, predictions: str) -> Iterable[str]:
        return predictions.split("\n")

    def served(self, model: Any, *inputs: Array) -> dict[str, Array]:
        logits = self.forward(model, *inputs)
        return {"logits": logits, "probabilities": ops.softmax(logits)}

    def example_inputs(self, count: int) -> list[np.ndarray]:
        return [
            np.random.default_rng(count).integers(
                self.outputs, size=(count, count + 4), dtype=np.int32
            )
        ]

    def export_notes(self) -> dict[str, Any]:
        return {"values": "logits", "symbols": self.vocabulary.numbers}

    def save_kann(self, model: Any, path: Path, **beside: Any) -> dict[str, Any]:
        kann.save([model], path, cost="ce_multi")
        return {"values": "probabilities"}

    def signature(self, batch: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (any_length(batch, "time"),)


def _sample(
    model: Any, prompt: np.ndarray, length: int, temperature: float, seed: int
) -> np.ndarray:
    known = len(prompt) - 1
    symbols = np.pad(prompt[1:], (0, length + -(known + length) % _PIECE), constant_values=BLANK)
    fill, key = jit_model(_fill_piece, model), jax.random.key(seed)
    before = prompt[0], jax.tree.map(np.asarray, model.initial_state(1))
    for start in track(range(0, len(symbols), _PIECE), "Writing"):
        piece = symbols[start : start + _PIECE]
        before, piece[:] = fill(before, piece, key, start, np.float32(temperature))
    return symbols[known : known + length]


def _fill_piece(
    model: Any, before: Any, symbols: Array, key: Array, start: Array, temperature: Array
) -> tuple[Any, Array]:
    keys = jax.random.split(jax.random.fold_in(key, start), _PIECE)
    return fill_blanks(model, before, symbols, keys, temperature, Vocabulary.UNKNOWN)


class TextData(DataConfig, frozen=True, tag="text"):
    """One text. Its end is the test split, and the part before that is for validation."""

    name: Literal["shakespeare"] | None = None
    path: Path | None = None
    window: Positive = 64
    validation: Fraction = 0.03
    test: Fraction = 0.1

    def prepare(self, seed: int, saved: Any = None) -> tuple[Task, Splits]:
        check_has_data(self.name, self.path, "shakespeare")
        path = self.path or fetch_shakespeare()
        text = read_text(path)
        test_start = len(text) - round(len(text) * self.test)
        train_end = test_start - round(len(text) * self.validation)
        if train_end < 2:
            raise ValueError(
                f"{path} has {len(text)} characters, which leaves too few to train on after "
                f"data.validation={self.validation} and data.test={self.test}."
            )
        alphabet = "".join(sorted(set(text[:train_end])))
        task = saved or NextCharacter(alphabet, self.window, keeps_window=True)
        return task, Splits(
            TextWindows(task.vocabulary.encode(text[:train_end]), self.window),
            task.held_out(text[train_end:test_start]),
            task.held_out(text[test_start:]),
        )


class CharacterRNNConfig(ModelConfig, frozen=True, tag="character_rnn"):
    """The arguments of :class:`CharacterRNN`."""

    tasks: ClassVar = (NextCharacter,)

    cell: Literal["rnn", "gru", "lstm"] = "gru"
    embedding: Positive = 64
    hidden: Positive = 256
    depth: Positive = 1
    dropout: Fraction = 0.0
    layer_norm: bool = False
    learn_initial_state: bool = False

    def build(self, task: NextCharacter, rngs: nnx.Rngs) -> nnx.Module:
        return CharacterRNN(task.outputs, **msgspec.structs.asdict(self), rngs=rngs)


class DecoderConfig(ModelConfig, frozen=True, tag="decoder"):
    """The arguments of :class:`Decoder`."""

    tasks: ClassVar = (NextCharacter,)

    features: Positive = 128
    heads: Positive = 4
    key_heads: Positive | None = None
    inner: Positive = 384
    depth: Positive = 4
    dropout: Fraction = 0.0

    def build(self, task: NextCharacter, rngs: nnx.Rngs) -> nnx.Module:
        return Decoder(task.outputs, task.window, **msgspec.structs.asdict(self), rngs=rngs)
