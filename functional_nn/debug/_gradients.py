"""Checking a gradient against finite differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_STEP = 1e-6


def check_gradients(
    function: Callable[..., Any],
    *args: Any,
    tolerance: float = 1e-3,
    directions: int = 3,
    seed: int = 0,
) -> dict[str, float]:
    """Compares the gradient of each floating-point argument with central differences.

    The gradient is taken in the arguments' own dtypes, for a random cotangent. The differences are
    taken in float64 along random directions, so ``function`` must not round to a narrower dtype.

    Args:
        function: Any JAX function. Arguments and results may be pytrees, Flax modules included.
        args: The point at which to check. It should not lie on a kink.
        tolerance: The relative error allowed.
        directions: How many directions to try for each array.
        seed: Seeds the cotangent and the directions.

    Returns:
        The relative error for each array, by its path in ``args``.

    Raises:
        AssertionError: If an error is above ``tolerance`` or NaN. The message names the arrays.
    """
    rng = np.random.default_rng(seed)
    leaves, structure = jax.tree.flatten_with_path(args)
    point = {jax.tree_util.keystr(path): leaf for path, leaf in leaves if _is_float(leaf)}

    def outputs(point: dict[str, Any]) -> list[jax.Array]:
        values = [point.get(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
        results = jax.tree.leaves(function(*jax.tree.unflatten(structure, values)))
        return [result for result in results if _is_float(result)]

    results, pullback = jax.vjp(outputs, point)
    if not point or not results:
        raise TypeError("check_gradients: needs a floating-point argument and result.")
    cotangents = [np.asarray(rng.normal(size=y.shape) * np.isfinite(y), y.dtype) for y in results]
    gradients = {path: np.asarray(x, np.float64) for path, x in pullback(cotangents)[0].items()}
    wide = {path: np.asarray(x, np.float64) for path, x in point.items()}
    evaluate = jax.jit(outputs)
    typical = max(np.nan_to_num(abs(x).sum() / (x.size or 1), posinf=0) for x in gradients.values())

    def projected(path: str, change: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            ys = map(np.asarray, evaluate(wide | {path: wide[path] + change}))
        pairs = zip(cotangents, ys, strict=True)
        return np.concatenate([(dy * np.where(dy == 0, 0, y)).ravel() for dy, y in pairs])

    def error(path: str) -> float:
        direction = rng.normal(size=wide[path].shape)
        step = _STEP * np.maximum(abs(wide[path]), 1)
        ahead, behind = (projected(path, sign * step * direction) for sign in (1, -1))
        measured = (ahead - behind) / 2
        claimed = gradients[path] * step * direction
        # A gradient that should be zero leaves only rounding: the differences', and its own.
        floors = 1e-10 * ahead, 1e-2 * typical * step
        scale = max(np.linalg.norm(each.ravel()) for each in (claimed, measured, *floors))
        return abs(claimed.sum() - measured.sum()) / (scale or 1)

    errors = {
        f"args{path}": float(np.max([error(path) for _ in range(directions)])) for path in point
    }
    wrong = [f"{path} by {size:.2g}" for path, size in errors.items() if not size <= tolerance]
    if wrong:
        raise AssertionError(f"Gradients differ from finite differences: {', '.join(wrong)}.")
    return errors


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)
