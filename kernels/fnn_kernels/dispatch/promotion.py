"""Keeps JAX's strict promotion settings, which are for checking the user's code, out of ours."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A context, or a decorator, in which ranks and dtypes are promoted as they are by default."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
