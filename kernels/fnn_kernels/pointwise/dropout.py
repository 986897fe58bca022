"""Dropout on ``[examples, elements]`` arrays, with a mask that is computed and never stored.

Arrays:
    starts: Each example's first position, as uint32. Positions wrap after 2**32.
    words: Three uint32: the hash's two seeds, and the least draw that keeps an element.
    scale: ``[1]``, what kept elements are multiplied by.
"""

import jax.numpy as jnp
from jax import Array

from fnn_kernels.blocks.formulas import fused
from fnn_kernels.blocks.loops import Ref
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.rows import has_long_rows
from fnn_kernels.pointwise.counter_hash import draw


def masked(x: Array, position: Array, words: Array | Ref, scale: Array | Ref) -> Array:
    """``x`` scaled where its uint32 ``position`` is kept, and 0 elsewhere."""
    keep = draw(position, words[0], words[1]).astype(jnp.int32) >= words[2].astype(jnp.int32)
    return jnp.where(keep, x * scale[0].astype(x.dtype), 0)


def _dropout(x: Array, starts: Array, words: Array, scale: Array) -> Array:
    position = starts[:, None] + jnp.arange(x.shape[1], dtype=jnp.uint32)
    return masked(wide(x), position, words, scale).astype(x.dtype)


dropout = fused("dropout", _dropout, (0, 0, None, None), (0,), has_long_rows)
