"""Examples of one fixed shape, held in an array that may be memory-mapped."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from functional_nn.data.batches._augment import Augmentation
from functional_nn.data.batches._source import CHECKSUM_ROWS, Batch, Source

# How much of a data set is read ahead of training, to learn its scaling and to check it.
_SAMPLE_VALUES = 2**23
_CHECKED_BYTES = 2**28


class Framing(msgspec.Struct, frozen=True):
    """How an image file is brought to a run's size, and to 8 bits.

    Attributes:
        crop: The share of the shorter side that a central crop keeps, or None to stretch it all.
        resample: The name of Pillow's filter.
        levels: The values of a 16-bit or 32-bit image that become 0 and 255. Without them, the
            upper 8 of 16 bits are kept.
    """

    crop: Annotated[float, msgspec.Meta(ge=0.01, le=1)] | None = 1.0
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    levels: tuple[float, float] | None = None


PLAIN = Framing()


@dataclass(frozen=True)
class Examples:
    """Inputs and their targets, if any.

    Attributes:
        origin: Names them in errors.
        x: The inputs, with examples on the leading axis.
        y: Labels or numbers.
        class_names: What the integers in ``y`` stand for, where the format says.
        files: Each example's own file, for images.
        sorts_classes: Whether the order of ``class_names`` means nothing.
        unpack: Makes the model's inputs of some rows of ``x``, if they are stored smaller.
        framing: How image files were made into ``x``.
    """

    origin: str
    x: np.ndarray
    y: np.ndarray | None = None
    class_names: list[str] | None = None
    files: list[str] | None = None
    sorts_classes: bool = False
    unpack: Callable[[np.ndarray], np.ndarray] | None = None
    framing: Framing = PLAIN

    def __post_init__(self) -> None:
        if self.x.dtype.kind not in "biuf" or self.x.ndim < 2 or not self.x.size:
            raise ValueError(
                f"{self.origin}: the inputs are {self.x.dtype} of shape {self.x.shape}, but need "
                "to be numbers of shape [examples, features] or [examples, height, width, ...]."
            )
        if self.y is not None and self.y.shape[:1] != self.x.shape[:1]:
            raise ValueError(
                f"{self.origin}: {len(self.x)} inputs, but targets of shape {self.y.shape}."
            )
        # A larger array is checked batch by batch, as it is read.
        if self.x.nbytes <= _CHECKED_BYTES:
            check_finite(self.x, np.arange(len(self.x)), self.origin)

    @property
    def is_read_whole(self) -> bool:
        """False for a large memory-mapped file, of which each batch reads only its own rows."""
        is_mapped = isinstance(self.x, np.memmap) and not self.files
        return not is_mapped or self.x.nbytes <= _CHECKED_BYTES

    def take(self, rows: np.ndarray) -> np.ndarray:
        """These inputs, in memory, with floating-point ones as finite float32."""
        x = np.asarray(self.x)[rows]
        if x.dtype.kind != "f":
            return x.astype(x.dtype.newbyteorder("="), copy=False)
        if x.dtype != np.float32 or self.x.nbytes > _CHECKED_BYTES:
            with np.errstate(over="ignore"):
                x = check_finite(x.astype(np.float32, copy=False), rows, self.origin)
        return self.unpack(x) if self.unpack else x


def check_finite(values: np.ndarray, rows: np.ndarray, origin: str) -> np.ndarray:
    """``values``, which are the examples ``rows`` of ``origin`` and must be finite."""
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        row = rows[np.argmin(finite.reshape(len(values), -1).all(axis=1))]
        raise ValueError(f"{origin}: the example at index {row} holds a NaN or an infinity.")
    return values


def is_constant(values: np.ndarray) -> bool:
    """Whether finite values differ only by rounding, in double or in single precision."""
    low, high = float(values.min()), float(values.max())
    span, size = high - low, max(abs(low), abs(high))
    if span <= 2**-47 * size:
        return True
    if size < 2**-40:  # What 0.1 + 0.2 - 0.3 leaves is a multiple of the last bit of 0.3.
        bits = values * 2.0**60
        return bool(np.abs(bits - bits.round()).max() < 1e-3 and size >= 2**-60)
    # Times and serial numbers may also differ in their last digits alone, but really do.
    return span <= min(2**-21 * size, 0.05) and len(np.unique(values)) <= 8


def reshaped(examples: Examples, shape: Sequence[int]) -> Examples:
    """The same examples, each with this shape."""
    if math.prod(shape) != math.prod(examples.x.shape[1:]):
        raise ValueError(
            f"data.shape = {list(shape)} does not fit {examples.origin}, "
            f"whose examples have shape {examples.x.shape[1:]}."
        )
    return replace(examples, x=examples.x.reshape(-1, *shape))


def channels_last(examples: Examples) -> Examples:
    """Images as ``[examples, height, width, channels]``, from no channel axis or a leading one."""
    x = examples.x
    if x.ndim == 3:
        return replace(examples, x=x[..., None])
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        return replace(examples, x=x.transpose(0, 2, 3, 1))
    return examples


class ArraySource(Source):
    """Some rows of :class:`Examples`, as batches of ``"x"`` and, given ``targets``, ``"y"``."""

    def __init__(
        self,
        examples: Examples,
        rows: np.ndarray,
        targets: np.ndarray | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._examples, self._rows = examples, rows
        self._targets, self._augmentation = targets, augmentation
        self.is_read_whole = examples.is_read_whole

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, rows: np.ndarray, bucket: int, draws: np.ndarray | None) -> Batch:
        rows = self._rows[rows]
        x = self._examples.take(rows)
        if self._augmentation and draws is not None:
            x = self._augmentation(x, draws)
        return {"x": x} if self._targets is None else {"x": x, "y": self._targets[rows]}

    def checksum(self, start: int) -> int:
        # As stored: unpacking a table's categories would take many times longer.
        for first in range(0, len(self), CHECKSUM_ROWS):
            rows = self._rows[first : first + CHECKSUM_ROWS]
            start = zlib.crc32(self._examples.x[rows].tobytes(), start)
            if self._targets is not None:
                start = zlib.crc32(self._targets[rows].tobytes(), start)
        return start


class Scaling(msgspec.Struct, frozen=True, tag="arrays", tag_field="kind"):
    """The shape of one example, and its standardisation along the last axis.

    Without ``mean``, inputs reach the model as they are. ``pixels`` are bytes, from 0 to 255.
    """

    shape: tuple[int, ...]
    pixels: bool
    mean: list[float] | None = None
    scale: list[float] | None = None
    # Whether the split kept copies together, which it must do again to find the same test split.
    groups_copies: bool = False
    framing: Framing = PLAIN
    # Whether the model refuses floats, as one that looks tokens up does.
    needs_integers: bool = False

    @classmethod
    def learn(cls, examples: Examples, rows: np.ndarray) -> "Scaling":
        """From an even spread of ``rows``, so that a large file is not read through."""
        shape, pixels = examples.x.shape[1:], bool(examples.x.dtype == np.uint8)
        stride = max(1, len(rows) * math.prod(shape) // _SAMPLE_VALUES)
        # In a flattened image, a pixel that is nearly always blank must not be blown up.
        width = 1 if pixels and len(shape) == 1 else shape[-1]
        sample = examples.take(rows[::stride]).reshape(-1, width).T.astype(np.float64, order="C")
        # Dividing a constant by the deviation of its rounding would blow any later change up.
        scale = [max(1.0, abs(x[0])) if is_constant(x) else x.std() for x in sample]
        mean = sample.mean(axis=1).tolist()
        return cls(shape, pixels, mean, list(map(float, scale)), framing=examples.framing)

    def conform(self, examples: Examples) -> Examples:
        """With this shape, from channels first, without a channel axis, or flattened."""
        if examples.files and not self.pixels:
            raise ValueError(
                f"{examples.origin} holds image files, but the run was not trained on pixels from "
                "0 to 255. Give arrays on the scale of its training data."
            )
        shape = examples.x.shape
        if self.pixels and examples.x.dtype.kind == "f":
            spread = examples.x[:: max(1, len(examples.x) // 16)]
            if spread.min() < 0 or (spread.max() <= 1 and spread.any()):
                raise ValueError(
                    f"{examples.origin} has values from {spread.min():.3g} to {spread.max():.3g}, "
                    "but the run takes pixels from 0 to 255, and scales them itself."
                )
        if shape[1:] == self.shape:
            return examples
        if shape[1:] == (math.prod(self.shape),):
            return replace(examples, x=examples.x.reshape(-1, *self.shape))
        if (examples := channels_last(examples)).x.shape[1:] != self.shape:
            raise ValueError(
                f"{examples.origin} has shape {shape}, but the run takes "
                f"({', '.join(map(str, ('examples', *self.shape)))})."
            )
        return examples

    def normalize(self, x: Any) -> Any:
        """What the model sees. It runs under ``jit``, so that batches travel as bytes."""
        if self.mean is None or self.scale is None:
            return x
        mean, scale = np.array(self.mean, np.float32), np.array(self.scale, np.float32)
        return (x.astype(np.float32) - mean) * (1 / scale)
