"""One piece of work in three forms: ours, plain JAX and PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

rng = np.random.default_rng(0)


class Problem(NamedTuple):
    """Three forms of ``f(*examples, *weights)``, where examples and result lead with the batch."""

    ours: Callable[..., Any]
    plain: Callable[..., Any]
    torch: Callable[..., Any]
    examples: list[np.ndarray]
    weights: list[np.ndarray]
    torch_layout: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Turns one of the weights into PyTorch's layout, before any timing."""
    layers: Callable[[], tuple[Any, Any, Any]] | None = None


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def random_kernel(*shape: int) -> np.ndarray:
    return normal(*shape, scale=np.prod(shape[:-1]) ** -0.5)


def three_layers(
    ours: Any, flax: Any, pytorch: Any, *sizes: Any
) -> Callable[[], tuple[Any, Any, Any]]:
    return lambda: (ours(*sizes, rngs=nnx.Rngs(0)), flax(*sizes, rngs=nnx.Rngs(0)), pytorch(*sizes))
