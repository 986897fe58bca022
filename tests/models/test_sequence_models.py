"""Beam search and the sequence models, against plain Python versions."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax

from functional_nn import models
from functional_nn.data import parse_trees
from functional_nn.data.text._trees import TreeSource
from functional_nn.data.text._vocabulary import Vocabulary

START, END, SYMBOLS, LONGEST = 1, 0, 3, 4
LIMITS = np.array([4, 4, 3, 1, 4, 9, 2, 4])
# For each example, logits after every possible history: only a cache kept in step finds them.
TABLES = np.random.default_rng(0).normal(size=(len(LIMITS), 2 * SYMBOLS**LONGEST, SYMBOLS))


def randomised(build, scale=0.5):
    """A model with every parameter random, and no initialiser compiled."""
    rng = np.random.default_rng(0)
    graph, parameters, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    parameters = jax.tree.map(lambda p: rng.normal(0, scale, p.shape).astype(p.dtype), parameters)
    rest = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), rest)
    model = nnx.merge(graph, parameters, rest)
    model.eval()
    return model


def search_tables(beam_size, length_penalty):
    def step(tokens, position, history):
        history = history * SYMBOLS + tokens
        return jnp.asarray(TABLES)[np.arange(len(TABLES))[:, None], history], history

    options = {"beam_size": beam_size, "length_penalty": length_penalty}
    return jax.jit(
        lambda history: models.beam_search(
            step, history, LIMITS, max_length=LONGEST, start=START, end=END, **options
        )
    )(np.zeros(len(LIMITS), np.int32))


def log_probability(table, tokens):
    total, history = 0.0, START
    for token in tokens:
        total += log_softmax(table[history])[token]
        history = history * SYMBOLS + token
    return total


def narrowing_search(table, limit, beam_size):
    live, ended = [()], []
    while live:
        choices = range(SYMBOLS) if len(live[0]) + 1 < limit else [END]
        grown = [(*prefix, token) for prefix in live for token in choices]
        grown.sort(key=lambda tokens: -log_probability(table, tokens))
        kept = grown[: beam_size - len(ended)]
        ended += [tokens for tokens in kept if tokens[-1] == END]
        live = [tokens for tokens in kept if tokens[-1] != END]
    return ended


@pytest.mark.parametrize(("beam_size", "penalty"), [(1, 0.0), (3, 1.0), (20, 0.6), (20, -0.5)])
def test_beam_search_matches_a_plain_search(beam_size, penalty):
    found = search_tables(beam_size, penalty)
    for table, limit, tokens, score in zip(TABLES, LIMITS.clip(0, LONGEST), *found, strict=True):
        if beam_size == 20:  # Wide enough to be exhaustive.
            ended = [(*body, END) for n in range(limit) for body in product([1, 2], repeat=n)]
        else:
            ended = narrowing_search(table, limit, beam_size)
        scores = {each: log_probability(table, each) / len(each) ** penalty for each in ended}
        best = max(scores, key=scores.get)
        assert tokens.tolist() == [*best] + [END] * (LONGEST - len(best))
        assert score == pytest.approx(scores[best], rel=1e-5)


def test_the_search_stops_once_nothing_can_beat_the_best():
    steps = []

    def step(tokens, position, cache):
        jax.debug.callback(steps.append, position)
        chances = jnp.where(position == 0, jnp.array([0.9, 0.1]), jnp.array([0.0, 1.0]))
        return jnp.broadcast_to(jnp.log(chances), (1, 2, 2)), cache

    options = {"max_length": 9, "start": START, "end": END, "beam_size": 2}
    found = jax.jit(lambda: models.beam_search(step, (), jnp.array([9]), **options))()
    assert found.scores.tolist() == pytest.approx([np.log(0.9)]) and len(steps) == 1


TRANSLATORS = {
    "transformer": lambda: models.Transformer(
        9, features=6, heads=2, inner=4, encoder_depth=1, decoder_depth=2, rngs=nnx.Rngs(0)
    ),
    "gru": lambda: models.GRUTranslator(
        9, embedding=4, encoder_hidden=3, decoder_hidden=5, attention=2, rngs=nnx.Rngs(0)
    ),
}


@pytest.mark.parametrize("name", TRANSLATORS)
def test_cached_search_scores_as_the_whole_model_does_with_other_padding(name):
    @nnx.jit
    def search_and_score(model, source):
        found = models.beam_search(
            *model.start_decoding(source, 6),
            jnp.array([6, 5, 6]),
            max_length=6,
            start=2,
            end=3,
            beam_size=3,
            length_penalty=3.0,
        )
        previous = jnp.pad(found.tokens[:, :-1], ((0, 0), (1, 0)), constant_values=2)
        return found, model(jnp.pad(source, ((0, 0), (0, 3))), previous)

    source = np.array([[4, 5, 6, 3], [7, 3, 0, 0], [8, 8, 3, 0]])
    found, logits = jax.device_get(search_and_score(randomised(TRANSLATORS[name]), source))
    lengths = (found.tokens == 3).argmax(1) + 1
    assert lengths.max() > 3
    for tokens, score, length, row in zip(*found, lengths, log_softmax(logits, -1), strict=True):
        expected = row[np.arange(length), tokens[:length]].sum() / length**3
        assert score == pytest.approx(expected, rel=1e-4)


def test_tree_lstm_matches_plain_recursion():
    model = randomised(lambda: models.TreeLSTM(4, 2, embedding=3, hidden=5, rngs=nnx.Rngs(0)))
    trees = parse_trees("(0 (1 a b) (0 c (1 a z)))\n(1 b)\n(0 a b c)", "trees")
    batch = TreeSource(trees, Vocabulary("abc"), "01").load(np.arange(3), 6, None)
    logits = nnx.jit(type(model).__call__)(model, batch["words"], batch["left"], batch["right"])

    def dense(layer, x):
        return x @ np.float64(layer.kernel[...]) + np.float64(layer.bias[...])

    def state(row, node):
        if batch["left"][row, node] < 0:
            vector = np.float64(model.embed.embedding[...])[batch["words"][row, node]]
            (i, o, u), kept = np.split(dense(model.leaf_gates, vector), 3), 0
        else:
            (h1, c1), (h2, c2) = (state(row, batch[side][row, node]) for side in ("left", "right"))
            i, o, u, f1, f2 = np.split(dense(model.branch_gates, np.append(h1, h2)), 5)
            kept = expit(f1) * c1 + expit(f2) * c2
        cell = expit(i) * np.tanh(u) + kept
        return expit(o) * np.tanh(cell), cell

    expected = [
        [dense(model.output, state(row, node)[0]) for node in range(11)] for row in range(3)
    ]
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_sampling_at_zero_temperature_follows_the_whole_model():
    options = {"layer_norm": True, "learn_initial_state": True, "embedding": 3, "hidden": 8}
    model = randomised(
        lambda: models.CharacterRNN(7, cell="lstm", depth=2, **options, rngs=nnx.Rngs(0)), 3
    )

    @nnx.jit
    def sample_and_score(model, prompt):
        sample = models.sample_symbols(model, prompt, jax.random.split(jax.random.key(0), 12), 0.0)
        return sample, model(jnp.append(prompt, sample)[None])[0, 2:-1]

    sample, logits = jax.device_get(sample_and_score(model, np.array([1, 5, 2])))
    assert len(set(sample)) > 1
    np.testing.assert_array_equal(sample, logits.argmax(-1))


def test_samples_have_the_tempered_distribution_without_the_banned_symbol():
    class Constant:
        def initial_state(self, batch):
            return None

        def step(self, symbols, state):
            return jnp.log(jnp.array([[50.0, 1.0, 3.0]])), state

    keys = jax.random.split(jax.random.key(0), 4000)
    sample = models.sample_symbols(Constant(), jnp.array([1]), keys, 0.5, banned=0)
    np.testing.assert_allclose(np.bincount(sample) / 4000, [0, 0.1, 0.9], atol=0.02)


@pytest.mark.parametrize("window", [1, 5])
def test_the_decoders_steps_equal_a_fresh_reading_of_what_its_window_holds(window):
    sizes = {"features": 8, "heads": 2, "key_heads": 1, "inner": 8, "depth": 2}
    model = models.Decoder(7, window, **sizes, rngs=nnx.Rngs(0))
    symbols = np.random.default_rng(0).integers(7, size=(2, 15))
    step, whole, state, first = jax.jit(model.step), jax.jit(model), model.initial_state(2), 0
    for now in range(10):
        first = now - window // 2 if now - first == window else first
        logits, state = step(symbols[:, now], state)
        want = whole(symbols[:, first : first + window])[:, now - first]
        np.testing.assert_allclose(logits, want, atol=1e-5)
