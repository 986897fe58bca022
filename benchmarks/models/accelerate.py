"""The gradient of unchanged stock Flax networks, with and without `accelerate`.

python -m benchmarks.models.accelerate
"""

from functools import partial

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.timing import race, relative_error
from functional_nn import accelerate


def flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


max_pool = partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
avg_pool = partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))


def networks(rngs: nnx.Rngs) -> dict[str, tuple[nnx.Module, tuple[int, ...]]]:
    """Each network, with the shape of its batch."""
    conv = partial(nnx.Conv, kernel_size=(3, 3), rngs=rngs)
    linear, relu = partial(nnx.Linear, rngs=rngs), nnx.relu
    return {
        "MNIST: 1-32-32, max pool, dense 128": (
            nnx.Sequential(
                *(conv(1, 32, padding="VALID"), relu, conv(32, 32, padding="VALID"), relu),
                *(max_pool, flatten, linear(4608, 128), relu, linear(128, 10)),
            ),
            (64, 28, 28, 1),
        ),
        "MNIST: 1-32-64, average pools, dense 256": (
            nnx.Sequential(
                *(conv(1, 32), relu, avg_pool, conv(32, 64), relu, avg_pool),
                *(flatten, linear(3136, 256), relu, linear(256, 10)),
            ),
            (64, 28, 28, 1),
        ),
        "CIFAR: 3-64-64-128-128, max pools": (
            nnx.Sequential(
                *(conv(3, 64), relu, conv(64, 64), relu, max_pool),
                *(conv(64, 128), relu, conv(128, 128), relu, max_pool, flatten, linear(8192, 10)),
            ),
            (32, 32, 32, 3),
        ),
    }


def measure(model: nnx.Module, shape: tuple[int, ...]) -> tuple[dict[str, float], float]:
    """The times of the three ways to take a gradient, and the largest error in any weight's."""
    rng = np.random.default_rng(0)
    x, labels = jax.device_put((rng.random(shape, np.float32), rng.integers(10, size=shape[0])))
    weights, structure = jax.tree.flatten(model)

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        logits = structure.unflatten(weights)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    gradients = {
        "stock": jax.jit(jax.grad(loss)),
        "inside": jax.jit(accelerate(jax.grad(loss))),
        "outside": jax.jit(jax.grad(accelerate(loss))),
    }
    want, *others = (gradient(weights, x) for gradient in gradients.values())
    error = max(max(map(relative_error, got, want)) for got in others)
    runs = {name: lambda f=f: jax.block_until_ready(f(weights, x)) for name, f in gradients.items()}
    return race(runs), error


def main() -> None:
    print("| Network | Batch | Stock (ms) | `accelerate(grad)` | `grad(accelerate)` | Error |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (model, shape) in networks(nnx.Rngs(0)).items():
        times, error = measure(model, shape)
        stock = times.pop("stock")
        cells = " | ".join(f"{time:.1f} ({stock / time:.1f}x)" for time in times.values())
        print(f"| {name} | {shape[0]} | {stock:.1f} | {cells} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
