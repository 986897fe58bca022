"""Where arrays hold their examples, and how ``vmap`` folds into that axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

Axes = tuple[int | None, ...]


class BatchAxes(NamedTuple):
    """The axes along which a function's arrays can be cut into independent examples.

    Attributes:
        batch_in: For each array, the axis of its examples, or ``None`` for one that they share.
        batch_out: Likewise for each result; ``None`` means that it is a sum over the examples.
    """

    batch_in: Axes
    batch_out: Axes

    def of_present(self, present: Sequence[bool]) -> "BatchAxes":
        """Without the entries of the arrays that are ``None``."""
        axes = zip(self.batch_in, present, strict=False)
        return self._replace(batch_in=tuple(axis for axis, is_present in axes if is_present))

    def folds(self, dims: Sequence[int | None]) -> bool:
        """Whether a ``vmap`` over these ``dims`` only adds examples."""
        shared = (dim for dim, axis in zip(dims, self.batch_in, strict=True) if axis is None)
        return None not in self.batch_out and all(dim is None for dim in shared)

    def fold(
        self,
        function: Callable[..., Sequence[Array]],
        arrays: Sequence[Array],
        dims: Sequence[int | None],
    ) -> tuple[list[Array], Axes]:
        """A batching rule that calls ``function`` once, on all the mapped examples together."""
        size = next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)
        folded, examples = [], 0
        for x, dim, axis in zip(arrays, dims, self.batch_in, strict=True):
            if axis is not None:
                x = jnp.moveaxis(batching.bdim_at_front(x, dim, size), 0, axis)
                examples, x = x.shape[axis + 1], lax.collapse(x, axis, axis + 2)
            folded.append(x)
        return [
            y.reshape(*y.shape[:axis], size, examples, *y.shape[axis + 1 :])
            for y, axis in zip(function(*folded), self.batch_out, strict=True)
            if axis is not None
        ], self.batch_out
