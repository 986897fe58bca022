"""Turns the window options of convolution and pooling into a checked geometry."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fnn_kernels.spatial.geometry import Axis, Windows
from jax import Array

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

ZERO_PADDINGS = "SAME", "VALID", "CAUSAL"


def as_tuples(value: Any) -> Any:
    """``value`` with its lists turned into tuples, so that it can be hashed."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def per_axis(op: str, name: str, value: Sizes, rank: int) -> tuple[int, ...]:
    """One positive integer for each spatial axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    sizes = tuple(_integer(op, name, value, each) for each in values)
    if len(sizes) != rank or min(sizes) < 1:
        raise ValueError(f"{op}: {name}={value!r} must be a positive integer, or {rank} of them.")
    return sizes


def _integer(op: str, name: str, whole: Any, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name}={whole!r} must hold integers.") from None


def pad_axes(op: str, axes: Sequence[Axis], padding: Padding, names: Sequence[str]) -> list[Axis]:
    """``axes`` with the padding that the option asks for, which may be one of ``names``."""
    if isinstance(padding, str) and padding.upper() in names:
        if padding.upper() == "CAUSAL" and len(axes) > 1:
            raise ValueError(f"{op}: padding={padding!r} needs one spatial axis, not {len(axes)}.")
        pairs = [_NAMED_PADDING[padding.upper()](axis) for axis in axes]
    else:
        each = padding if isinstance(padding, Sequence) else (padding,) * len(axes)
        listed: list[Any] = [pair if isinstance(pair, Sequence) else (pair, pair) for pair in each]
        if isinstance(padding, str) or [len(pair) for pair in listed] != [2] * len(axes):
            raise ValueError(
                f"{op}: padding={padding!r} must be {', '.join(map(repr, names))}, an integer, "
                f"or one (before, after) pair for each of the {len(axes)} spatial axes."
            )
        whole: Callable[[Any], int] = functools.partial(_integer, op, "padding", padding)
        pairs = [(whole(before), whole(after)) for before, after in listed]
        if min(map(min, pairs)) < 0:
            raise ValueError(f"{op}: padding={padding!r} must not be negative.")
    return [
        axis._replace(before=before, after=after)
        for axis, (before, after) in zip(axes, pairs, strict=True)
    ]


def _same(axis: Axis) -> tuple[int, int]:
    total = max(axis.reach(-(-axis.size // axis.stride)) - axis.size, 0)
    return total // 2, total - total // 2


def _centred(axis: Axis) -> tuple[int, int]:
    return (axis.span - 1) // 2, axis.span // 2


_NAMED_PADDING: dict[str, Callable[[Axis], tuple[int, int]]] = {
    "SAME": _same,
    "VALID": lambda axis: (0, 0),
    "CAUSAL": lambda axis: (axis.span - 1, 0),
    "REFLECT": _centred,
    "CIRCULAR": _centred,
}


def make_axes(
    op: str,
    x: Array,
    window: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes = 1,
    names: Sequence[str] = ZERO_PADDINGS,
) -> list[Axis]:
    """The windows over ``x``, of shape ``[batch, *spatial, channels]``."""
    rank = len(window)
    strides, dilations = (
        per_axis(op, "stride", stride, rank),
        per_axis(op, "dilation", dilation, rank),
    )
    bare = [
        Axis(size, taps, step, dilation=spacing)
        for size, taps, step, spacing in zip(x.shape[1:-1], window, strides, dilations, strict=True)
    ]
    axes = pad_axes(op, bare, padding, names)
    for axis in axes:
        if axis.outputs < 1:
            raise ValueError(
                f"{op}: the window covers {axis.span} positions, but x of shape {x.shape} with "
                f"padding={padding!r} has only {axis.before + axis.size + axis.after}."
            )
    return axes


def as_plane(axes: Sequence[Axis]) -> Windows:
    """The last two axes as rows and columns: a sequence is an image of one row."""
    return Windows(Axis(), axes[0]) if len(axes) == 1 else Windows(*axes[-2:])


def spatial_layout(rank: int) -> str:
    names = ("length", "height, width", "depth, height, width")[rank - 1]
    return f"[batch, {names}, channels]"


def check_spatial(op: str, x: Array) -> None:
    """``x`` must be a batch of signals, images or volumes, none of them empty."""
    if x.ndim not in (3, 4, 5) or 0 in x.shape[1:-1]:
        raise ValueError(
            f"{op}: x has shape {x.shape}, but needs [batch, *spatial, channels], with one to "
            "three spatial axes and at least one position."
        )
