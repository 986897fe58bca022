"""Argument checks that the operators share. Each error names the operator and what it received."""

import operator
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

T = TypeVar("T")
Axes = int | Sequence[int] | None
Shape = tuple[int, ...]


def as_operand(op: str, x: Any, name: str = "x") -> Array:
    """``jnp.asarray``, without its cost for what is already an array."""
    if isinstance(x, Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise not_an_array(op, x, name) from None


def as_operands(op: str, tree: T, name: str) -> T:
    """A pytree with ``as_operand`` of each leaf."""
    return jax.tree.map(lambda leaf: as_operand(op, leaf, name), tree)


def not_an_array(op: str, x: Any, name: str) -> TypeError:
    """The error for an operand that holds something other than numbers."""
    return TypeError(f"{op}: {name} is {reprlib.repr(x)}, but needs to be an array of numbers.")


def as_floating(op: str, x: ArrayLike, name: str = "x") -> Array:
    """``x`` as an array, which must have a floating-point dtype."""
    array = as_operand(op, x, name)
    if array.dtype.kind != "f" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype}, but needs a floating-point one. "
            f"Pass {name}.astype(float)."
        )
    return array


def as_integer(op: str, x: ArrayLike, name: str = "x") -> Array:
    """``x`` as an array, which must have an integer dtype."""
    array = as_operand(op, x, name)
    _check_integer(op, array.dtype, name)
    return array


def _check_integer(op: str, dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "iu":
        raise TypeError(f"{op}: {name} has dtype {dtype}, but needs an integer one.")


def as_static_integers(op: str, value: Any, name: str) -> Shape:
    """One Python integer or a sequence of them, as a tuple. Symbolic sizes count as integers."""
    listed = value if isinstance(value, Sequence) else (value,)
    try:
        return tuple(map(_as_size, listed))
    except TypeError:
        raise TypeError(f"{op}: {name}={value!r} must hold integers.") from None


def _as_size(size: Any) -> Any:
    return size if type(size) is int or jax.export.is_symbolic_dim(size) else operator.index(size)


def normalize_axis(op: str, axis: int, ndim: int) -> int:
    """``axis`` counted from the front."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{op}: axis={axis!r} must be an integer.") from None
    if not -ndim <= axis < ndim:
        raise ValueError(f"{op}: axis={axis} is out of range for an array with {ndim} axes.")
    return axis % ndim


def normalize_axes(op: str, axis: Axes, ndim: int) -> Shape:
    """One axis, several, or all for ``None``, as a tuple counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    listed = axis if isinstance(axis, Sequence) else (axis,)
    axes = tuple(normalize_axis(op, each, ndim) for each in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axis={axis} names an axis twice.")
    return axes


def check_rank(op: str, x: Array, rank: int, name: str = "x", layout: str = "") -> None:
    """``x`` must have ``rank`` axes, which ``layout`` may name: ``"[batch, time]"``."""
    if x.ndim != rank:
        needed = f"{rank} axes, {layout}" if layout else f"{rank} axes"
        raise ValueError(f"{op}: {name} has shape {x.shape}, but needs {needed}.")


def check_shape(op: str, x: Array, shape: Sequence[int], name: str = "x") -> None:
    """``x`` must have exactly this shape."""
    if x.shape != tuple(shape):
        raise ValueError(f"{op}: {name} has shape {x.shape}, but needs {tuple(shape)}.")


def check_choice(op: str, value: Any, choices: Collection[Any], name: str) -> None:
    """``value`` must be one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{op}: {name}={value!r} is not one of {', '.join(map(repr, choices))}.")


def broadcast_shape(op: str, *shapes: Shape) -> Shape:
    """The shape that all of ``shapes`` broadcast to."""
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{op}: shapes {listed} do not broadcast together.") from None


def check_broadcasts_to(op: str, x: Array, shape: Shape, name: str = "x") -> None:
    """``x`` must broadcast to ``shape`` without enlarging it."""
    aligned = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, full) for size, full in aligned):
        raise ValueError(f"{op}: {name} has shape {x.shape}, which does not broadcast to {shape}.")


def any_traced(tree: Any) -> bool:
    """Whether a pytree holds a value that is unknown until the compiled program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_indices(
    op: str, indices: ArrayLike, size: int, name: str = "indices", *, ignore: int | None = None
) -> Array:
    """``indices`` as signed integers of at least 32 bits, each in ``[0, size)`` or ``ignore``.

    Only concrete values can be checked, so call this outside the compiled core. The core answers a
    traced bad index with NaN: see ``in_range`` and ``nan_unless``.
    """
    listed = type(indices) in (list, tuple)
    if any_traced(indices) if listed else isinstance(indices, jax.core.Tracer):
        array = as_integer(op, indices, name)
    else:
        values = np.asarray(indices)
        if listed and not values.size:
            values = values.astype(np.int32)  # NumPy makes an empty list floating-point.
        _check_integer(op, values.dtype, name)
        flat = values.ravel() if ignore is None else values[values != ignore]
        # For a few indices, argmin and argmax cost far less than min and max.
        for extreme in (flat.item(flat.argmin()), flat.item(flat.argmax())) if flat.size else ():
            if not 0 <= extreme < size:
                raise IndexError(f"{op}: {name} holds {extreme}, which is outside [0, {size}).")
        array = indices if isinstance(indices, Array) else jnp.asarray(values)
    wide_enough = array.dtype.kind == "i" and array.dtype.itemsize >= 4
    return array if wide_enough else array.astype(int)


def in_range(indices: Array, size: int) -> Array:
    """Which of ``indices`` lie in ``[0, size)``."""
    return (indices >= 0) & (indices < size)


def nan_unless(valid: Array, x: Array) -> Array:
    """``x``, with NaN where ``valid`` is false. Linear in ``x``, so backward rules may use it.

    Integers have no NaN: they get their dtype's most negative value, or the largest if unsigned.
    """
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)
    if x.dtype == bool:
        return x & valid
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return x  # A random key.
    limits = jnp.iinfo(x.dtype)
    return jnp.where(valid, x, np.array(limits.min or limits.max, x.dtype))
