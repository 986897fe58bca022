"""Numbers for characters, words and pieces of words."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise, repeat
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from functional_nn._extras import import_extra

# The target at a position that has none, such as padding.
NO_LABEL = -1


class Vocabulary:
    """A list of symbols, numbered from 1. Any other symbol is ``UNKNOWN``."""

    UNKNOWN = 0

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = list(symbols)
        self.numbers = {symbol: number for number, symbol in enumerate(self.symbols, 1)}

    @classmethod
    def learn(cls, symbols: Iterable[str], *, min_count: int = 1) -> Self:
        """The symbols that occur at least ``min_count`` times, in sorted order."""
        return cls(sorted(s for s, count in Counter(symbols).items() if count >= min_count))

    def __len__(self) -> int:
        return len(self.symbols) + 1

    def encode(self, symbols: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self.numbers.get, symbols, repeat(self.UNKNOWN)), np.int32)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        return ["\ufffd" if n == self.UNKNOWN else self.symbols[n - 1] for n in numbers]


class Subwords:
    """Byte-pair pieces, by SentencePiece. ``model`` is the content of its model file."""

    PAD, UNKNOWN, START, END = range(4)

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = import_extra("sentencepiece", "translate").SentencePieceProcessor(
            model_proto=model
        )

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int) -> Self:
        """Learn ``size`` pieces, or fewer if the text has no more."""
        model = io.BytesIO()
        try:
            import_extra("sentencepiece", "translate").SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                # Its default rewrites characters, so translations would not match references.
                normalization_rule_name="identity",
                pad_id=cls.PAD,
                unk_id=cls.UNKNOWN,
                bos_id=cls.START,
                eos_id=cls.END,
                num_threads=1,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise ValueError(
                f"Cannot learn {size} subwords from text of {len(set(''.join(sentences)))} "
                f"distinct characters: {error}"
            ) from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, sentences: Sequence[str]) -> list[np.ndarray]:
        """Each sentence's pieces, followed by ``END``."""
        # No piece spans a space, so each different word is cut once. But SentencePiece drops its
        # own mark for a space at the end of a text, so a word must not end at one.
        text = pa.array(sentences, pa.large_string())
        has_mark = pc.match_substring(text, "\N{LOWER ONE EIGHTH BLOCK}").true_count
        words = pc.split_pattern(text, " ", max_splits=0 if has_mark else None)
        different = words.flatten().dictionary_encode()
        cut = self._processor.encode(different.dictionary.to_pylist())
        pieces = pa.array(cut, pa.large_list(pa.int32())).take(different.indices)
        bounds = pieces.offsets.to_numpy()[words.offsets.to_numpy()]
        flat = np.insert(pieces.flatten().to_numpy(), bounds[1:], self.END)
        return [flat[a:b] for a, b in pairwise((bounds + np.arange(len(bounds))).tolist())]

    def decode(self, pieces: np.ndarray) -> str:
        """The sentence that ``pieces`` spell. ``PAD``, ``START`` and ``END`` spell nothing."""
        return self._processor.decode(pieces.tolist())
