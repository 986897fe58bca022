"""Beam search in float32 and int8, against CTranslate2 with the same weights.

    python -m benchmarks.models.translation_int8 [CASE ...]

The weights are random and the end token is never likely, so both take every step that they may.
CTranslate2 gets the better of two threads on the batch and one thread on each half of it.
"""

import argparse
import tempfile
from functools import partial
from typing import Any

import ctranslate2
import jax
import numpy as np
from flax import nnx

from benchmarks.timing import race
from functional_nn import freeze, models

START, END, LENGTH, BEAM = 2, 3, 16, 5
WORDS = ["<blank>", "<unk>", "<s>", "</s>", *map(str, range(4, 4000))]
CASES = {"usual": (32, 128), "one": (1, 128), "features": (16, 512)}  # Sentences and features.


def _copy_norm(spec: Any, norm: Any) -> None:
    spec.gamma, spec.beta = np.array(norm.scale), np.array(norm.bias)


def _copy_dense(spec: Any, *fused: Any) -> None:
    spec.weight = np.concatenate([np.array(layer.kernel) for layer in fused], 1).T.copy()
    spec.bias = np.concatenate([np.array(layer.bias) for layer in fused])


def _copy_block(spec: Any, block: Any) -> None:
    own = block.attention
    _copy_norm(spec.self_attention.layer_norm, block.attention_norm)
    _copy_dense(spec.self_attention.linear[0], own.query, own.key, own.value)
    _copy_dense(spec.self_attention.linear[1], own.out)
    if hasattr(spec, "attention"):
        other = block.source_attention
        _copy_norm(spec.attention.layer_norm, block.source_norm)
        _copy_dense(spec.attention.linear[0], other.query)
        _copy_dense(spec.attention.linear[1], other.key, other.value)
        _copy_dense(spec.attention.linear[2], other.out)
    _copy_norm(spec.ffn.layer_norm, block.feed_forward_norm)
    _copy_dense(spec.ffn.linear_0, block.widen)
    _copy_dense(spec.ffn.linear_1, block.narrow)


def save_for_peer(model: models.Transformer, folder: str) -> None:
    depths, heads = (len(model.encoder), len(model.decoder)), model.encoder[0].attention.heads
    spec = ctranslate2.specs.TransformerSpec.from_config(depths, heads)
    for layer in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        layer.weight = np.array(model.embed.embedding)
    index = np.arange(model.features)
    angles = np.arange(LENGTH + 1)[:, None] * 1e-4 ** (index // 2 * 2 / model.features)
    waves = np.where(index % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
    for side, blocks, norm in (
        (spec.encoder, model.encoder, model.encoder_norm),
        (spec.decoder, model.decoder, model.decoder_norm),
    ):
        side.position_encodings.encodings = waves
        _copy_norm(side.layer_norm, norm)
        for layer, block in zip(side.layer, blocks, strict=True):
            _copy_block(layer, block)
    spec.register_source_vocabulary(WORDS)
    spec.register_target_vocabulary(WORDS)
    spec.validate()
    spec.optimize()
    spec.save(folder)


def check_agreement(peer: Any, text: list[list[str]], ours: Any) -> None:
    """Our last step forces the end token and CTranslate2's does not, so its beam is rescored."""
    found = peer.translate_batch(
        text, beam_size=BEAM, num_hypotheses=BEAM, max_decoding_length=LENGTH - 1
    )
    for sentence, beam, tokens, score in zip(text, found, *ours, strict=True):
        ended = peer.score_batch([sentence] * BEAM, beam.hypotheses)
        best = max(ended, key=lambda each: sum(each.log_probs))
        np.testing.assert_equal([WORDS[token] for token in tokens], best.tokens)
        np.testing.assert_allclose(score, np.mean(best.log_probs), rtol=1e-4)


def measure(sentences: int, features: int, folder: str) -> dict[str, float]:
    """Each contestant's time, once their translations have been found to agree in float32."""
    rng = np.random.default_rng(0)
    model = models.Transformer(len(WORDS), features=features, inner=4 * features, rngs=nnx.Rngs(0))
    model.embed.embedding[END] = 0
    # Without mixed signs here, a tied embedding only repeats the token that it is given.
    model.decoder_norm.scale[...] *= rng.choice(np.float32([-1, 1]), features)
    model.eval()
    save_for_peer(model, folder)
    source = rng.integers(4, len(WORDS), (sentences, LENGTH), np.int32)
    text, limits = [[WORDS[token] for token in row] for row in source], np.full(sentences, LENGTH)

    def search(source: jax.Array) -> Any:
        step, cache = model.start_decoding(source, LENGTH)
        return models.beam_search(
            step, cache, limits, max_length=LENGTH, start=START, end=END, beam_size=BEAM
        )

    contestants: dict[str, Any] = {}
    for precision in ("float32", "int8"):
        frozen = freeze(search, precision=precision)
        contestants[f"ours {precision}"] = lambda frozen=frozen: jax.device_get(frozen(source))
        for parts in (1, 2):
            peer = ctranslate2.Translator(
                folder, compute_type=precision, inter_threads=parts, intra_threads=2 // parts
            )
            contestants[f"CTranslate2 {precision} in {parts}"] = partial(
                peer.translate_batch,
                text,
                max_batch_size=-(-sentences // parts),
                beam_size=BEAM,
                max_decoding_length=LENGTH,
            )
        if precision == "float32":
            check_agreement(peer, text, contestants["ours float32"]())
    return race(contestants, rounds=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            times = measure(*CASES[name], folder)
        for precision in ("float32", "int8"):
            ours = times[f"ours {precision}"]
            theirs = min(times[f"CTranslate2 {precision} in {parts}"] for parts in (1, 2))
            print(
                f"{name:10}{precision:8}{ours:7.1f} ms, CTranslate2 {theirs:7.1f} ms: "
                f"{theirs / ours:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
