"""Beam search with a Transformer, against the same search in PyTorch with the same weights.

    python -m benchmarks.models.beam_search [CASE ...]

The weights are random and the end token is never likely, so both take every step that they may.
"""

import argparse
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from torch.nn import functional

from benchmarks.timing import race
from functional_nn import models

START, END = 2, 3


class Case(NamedTuple):
    sentences: int = 32
    length: int = 16  # Of the source, and of its translation.
    beam: int = 5
    vocabulary: int = 4000
    features: int = 128


CASES = {
    "usual": Case(),
    "one": Case(sentences=1),
    "greedy": Case(beam=1),
    "long": Case(sentences=4, length=160),
    "beam": Case(sentences=4, beam=50),
    "vocabulary": Case(vocabulary=40_000),
    "features": Case(sentences=16, features=512),
}


class TorchSearch:
    """Caches keys and values, and projects the source once for all of a sentence's hypotheses."""

    def __init__(self, model: models.Transformer) -> None:
        self.model = jax.tree.map(lambda x: torch.from_numpy(np.array(x)), _weights(model))
        self.heads = model.encoder[0].attention.heads

    def embed(self, tokens: Any, positions: Any) -> Any:
        table = self.model["embed"]["embedding"]
        index = torch.arange(width := table.shape[1])
        angles = positions[..., None] * 1e-4 ** (index // 2 * 2 / width)
        return table[tokens] * width**0.5 + torch.where(index % 2 == 1, angles.cos(), angles.sin())

    def project(self, attention: Any, x: Any, names: tuple[str, ...] = ("key", "value")) -> Any:
        return [
            _dense(attention[n], x).unflatten(2, (self.heads, -1)).transpose(1, 2) for n in names
        ]

    def attend(self, attention: Any, x: Any, seen: Any) -> Any:
        y = functional.scaled_dot_product_attention(*self.project(attention, x, ("query",)), *seen)
        return _dense(attention["out"], y.transpose(1, 2).flatten(2))

    def encode(self, source: Any) -> Any:
        x = self.embed(source, torch.arange(source.shape[1]))
        for layer in self.model["encoder"].values():
            y, attention = _norm(layer["attention_norm"], x), layer["attention"]
            x = _feed_forward(layer, x + self.attend(attention, y, self.project(attention, y)))
        return _norm(self.model["encoder_norm"], x)

    @torch.inference_mode()
    def __call__(self, source: Any, beam: int) -> Any:
        """The best score for each sentence."""
        (batch, steps), layers = source.shape, self.model["decoder"].values()
        memory = self.encode(source)
        sources = [self.project(layer["source_attention"], memory) for layer in layers]
        pasts = [[torch.empty(0)] * 2 for _ in layers]
        last, totals = torch.full((batch, beam), START), torch.full((batch, beam), -torch.inf)
        totals[:, 0] = 0
        for position in range(steps):
            x = self.embed(last, torch.tensor(position))
            for layer, past, seen in zip(layers, pasts, sources, strict=True):
                y = _norm(layer["attention_norm"], x).flatten(0, 1)[:, None]
                new = self.project(layer["attention"], y)
                past[:] = [torch.cat(pair, 2) for pair in zip(past, new, strict=True)]
                x = x + self.attend(layer["attention"], y, past).view(x.shape)
                y = _norm(layer["source_norm"], x)
                x = _feed_forward(layer, x + self.attend(layer["source_attention"], y, seen))
            logits = _norm(self.model["decoder_norm"], x) @ self.model["embed"]["embedding"].T
            grown = logits.log_softmax(-1).add_(totals[..., None])
            if position == steps - 1:
                break
            totals, chosen = grown.flatten(1).topk(beam)
            last = chosen % logits.shape[-1]
            if beam > 1:
                parents = (chosen // logits.shape[-1] + beam * torch.arange(batch)[:, None]).ravel()
                pasts = [[each.index_select(0, parents) for each in past] for past in pasts]
        return grown[..., END].amax(1) / steps


def _weights(model: nnx.Module) -> Any:
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def _dense(layer: Any, x: Any) -> Any:
    return functional.linear(x, layer["kernel"].T, layer["bias"])


def _norm(layer: Any, x: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], layer["scale"], layer["bias"])


def _feed_forward(layer: Any, x: Any) -> Any:
    inner = _dense(layer["widen"], _norm(layer["feed_forward_norm"], x)).relu_()
    return x + _dense(layer["narrow"], inner)


def measure(case: Case) -> dict[str, float]:
    """Each contestant's time, once their scores have been found to agree."""
    sizes: dict[str, Any] = {"features": case.features, "inner": 4 * case.features}
    model = models.Transformer(case.vocabulary, **sizes, rngs=nnx.Rngs(0))
    model.embed.embedding[END] = 0
    model.eval()
    source = np.random.default_rng(0).integers(4, case.vocabulary, (case.sentences, case.length))
    limits, peer = np.full(case.sentences, case.length), TorchSearch(model)

    @jax.jit
    def search(model: models.Transformer, source: jax.Array) -> jax.Array:
        step, cache = model.start_decoding(source, case.length)
        return models.beam_search(
            step, cache, limits, max_length=case.length, start=START, end=END, beam_size=case.beam
        ).scores

    contestants = {
        "ours": lambda: np.asarray(search(model, source)),
        "PyTorch": lambda: peer(torch.from_numpy(source), case.beam).numpy(),
    }
    np.testing.assert_allclose(*(run() for run in contestants.values()), rtol=1e-4)
    return race(contestants, rounds=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or CASES
    for name in names:
        ours, theirs = measure(CASES[name]).values()
        print(
            f"{name:12}{ours:8.1f} ms, PyTorch {theirs:8.1f} ms: {theirs / ours:.2f}x", flush=True
        )


if __name__ == "__main__":
    main()
