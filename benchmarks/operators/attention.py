"""Attention and rotary positions, beside PyTorch and plain JAX.

python -m benchmarks.operators.attention [NAME ...]

All but the decoding cases include the gradients. Each contestant has its own layout. For 16 bits
the peers get bfloat16 arrays, while ours stay in float32 and are converted inside the kernel.
"""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.operators.sequences import normal, with_gradients
from benchmarks.timing import race, relative_error
from functional_nn import ops


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    depth: int
    rule: str = ""


ATTENTION = {
    "small": Case(4, 16, 16, 4, 4, 16),
    "vit": Case(8, 197, 197, 6, 6, 64),
    "bert": Case(8, 128, 128, 12, 12, 32, "padded"),
    "t5": Case(8, 128, 128, 8, 8, 64, "bias"),
    "llama": Case(4, 256, 256, 8, 2, 32, "causal"),
    "mistral": Case(1, 1024, 1024, 8, 2, 64, "window"),
    "decoding": Case(4, 1, 512, 8, 8, 64, "padded"),
    "grouped-decoding": Case(4, 1, 512, 8, 2, 64, "padded"),
}
ROTARY = {"rotary-small": (2, 16, 4, 16), "rotary": (4, 256, 8, 64)}
WINDOW = 128


def timed(function, dy, *arrays):
    """The function with its gradients, or alone if there is one query."""
    if dy.shape[1] > 1:
        return with_gradients(function, dy, *arrays)
    compiled, operands = jax.jit(function), jax.device_put(arrays)
    return lambda: [compiled(*operands).block_until_ready()]


def timed_in_torch(function, dtype, dy, *arrays):
    """Likewise, with heads before time. The result comes first."""
    dy, *tensors = (torch.tensor(x).to(dtype) for x in (dy, *arrays))
    dy, *tensors[:3] = (x.transpose(1, 2).contiguous() for x in (dy, *tensors[:3]))
    if dy.shape[2] == 1:
        return lambda: [function(*tensors)]
    tensors = [x.requires_grad_() for x in tensors]
    return lambda: [y := function(*tensors), *torch.autograd.grad(y, tensors, dy)]


def attention(case):
    batch, queries, keys, heads, key_heads, depth, rule = case
    dy, query = normal((2, batch, queries, heads, depth))
    arrays = [query, *normal((2, batch, keys, key_heads, depth))]
    arrays += [normal((1, heads, queries, keys))] * (rule == "bias")
    lengths = np.linspace(0.75 * keys, keys, batch)
    mask = np.arange(keys) < lengths[:, None, None, None] if rule == "padded" else None
    causal, window = rule in ("causal", "window"), (WINDOW, 0) if rule == "window" else None
    seen = np.triu(np.tri(keys, dtype=bool), -WINDOW) if window else mask
    seen = None if seen is None else torch.tensor(seen)

    def ours(q, k, v, bias=None, precision=None):
        rules = {"mask": mask, "causal": causal, "window": window}
        return ops.dot_product_attention(q, k, v, bias=bias, **rules, precision=precision)

    def plain(q, k, v, bias=None):
        rules = {"mask": mask, "is_causal": causal, "local_window_size": window}
        return jax.nn.dot_product_attention(q, k, v, bias, **rules)

    def peer(q, k, v, bias=seen):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, is_causal=rule == "causal", enable_gqa=key_heads < heads
        )

    return {
        "ours": timed(ours, dy, *arrays),
        "torch": timed_in_torch(peer, torch.float32, dy, *arrays),
        "plain": timed(plain, dy, *arrays),
        "ours16": timed(partial(ours, precision="bfloat16"), dy, *arrays),
        "torch16": timed_in_torch(peer, torch.bfloat16, dy, *arrays),
    }


def rotary(shape):
    (dy, x), half = normal((2, *shape)), shape[3] // 2
    angles = np.float32(np.arange(shape[1])[:, None] * 1e4 ** (-np.arange(half) / half))
    cos, sin = np.cos(angles), np.sin(angles)
    tables = torch.tensor(cos), torch.tensor(sin)

    def turned(x, cos, sin, join):
        first, second = x[..., :half], x[..., half:]
        return join([first * cos - second * sin, second * cos + first * sin], -1)

    return {
        "ours": timed(ops.rotary, dy, x),
        "torch": timed_in_torch(lambda x: turned(x, *tables, torch.cat), torch.float32, dy, x),
        "plain": timed(lambda x: turned(x, cos[:, None], sin[:, None], jnp.concatenate), dy, x),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(ATTENTION | ROTARY))
    names = parser.parse_args().names
    columns = "ours", "torch", "plain", "ours16", "torch16"
    print("| Case | Ours, ms | PyTorch | Plain JAX | Ours, 16 bits | PyTorch, 16 bits |")
    print("| --- " * 6 + "|")
    for name in names or ATTENTION | ROTARY:
        contestants = attention(ATTENTION[name]) if name in ATTENTION else rotary(ROTARY[name])
        want = contestants["torch"]()[0].detach().transpose(1, 2)
        error = relative_error(contestants["ours"]()[0], want)
        assert error < 1e-5, f"{name}: the results differ by {error:.1e}"
        ms = race(contestants, rounds=3, seconds=0.02)
        cells = (f"{ms[who]:.3g}" if who in ms else "" for who in columns)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
