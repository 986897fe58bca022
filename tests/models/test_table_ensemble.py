"""The ensemble for tables, against the same formulas in float64, and trained on awkward tables."""

from statistics import NormalDist

import jax
import numpy as np
import pytest
from flax import nnx

from functional_nn import data, models, training
from functional_nn.models._table_ensemble import Stretch
from functional_nn.training import _train
from functional_nn.training.tasks.heads._supervised import Supervised
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")
KNOTS = [([-1.0, 0.0, 0.5, 3.0], [0.1, 0.5, 0.7, 0.99]), ([0.0, 1.0], [0.45, 0.95])]


def reference(weights, row):
    """Each member's outputs for one row, with interpolation in place of filled bins."""
    numbers, categories, words = weights["embeddings"].values()
    vectors = []
    for index, (values, ranks) in enumerate(KNOTS):
        (by_rank, by_value), x = numbers["directions"][:, index], row[index]
        curve = np.cumsum(np.pad(numbers["curve"][index], [(0, 0), (1, 0)]), axis=1)
        at_knots = np.outer(by_rank, list(map(NormalDist().inv_cdf, ranks)))
        at_knots += 0.5 * curve[:, : len(values)]
        at_knots -= at_knots[:, [values.index(0.0)]]
        vector = [np.interp(x, values, each) for each in at_knots]
        vectors.append(vector + 0.4 * x / np.sqrt(1 + x * x / 9) * by_value)
    vectors += [categories["table"][1 + int(row[2])], categories["table"][5 + int(row[3])]]
    known = [int(word) for word in row[4:] if word >= 0]
    vectors.append(words["table"][known].sum(axis=0) / np.sqrt(max(len(known), 1)))
    layer = weights["layers"][0]
    hidden = np.maximum(
        np.concatenate(vectors) * weights["scale"] @ layer["kernel"] + layer["bias"], 0
    )
    return np.einsum("mf,mfo->mo", hidden, weights["heads"]) + weights["bias"]


@pytest.mark.parametrize("outputs", [2, 100])
def test_members_follow_their_formula(outputs):
    rng = np.random.default_rng(0)
    sizes = {"categories": [3, 2], "texts": [(7, 3)], "size": 3, "hidden": [5], "dropout": 0}
    model = nnx.jit(lambda: models.TableEnsemble(KNOTS, outputs, **sizes, rngs=nnx.Rngs(0)))()
    state = nnx.state(model, nnx.Param)
    nnx.update(model, state := jax.tree.map(lambda w: np.float32(rng.normal(size=w.shape)), state))
    x = np.array(
        [[0.2, 1, 2, 0, 6, -1, 1], [-1e30, 0, -1, -1, -1, -1, -1], [9, 0.3, 0, 1, 0, 0, 3]]
    )
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(state))
    got = nnx.jit(models.TableEnsemble.members)(model, np.float32(x))
    np.testing.assert_allclose(got, [reference(weights, row) for row in x], rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="a row has 6 values, but needs 7"):
        model(x[:, 1:])


def test_each_member_drops_whole_columns_of_its_own():
    sizes = {"categories": [3], "size": 4, "hidden": [], "column_dropout": 0.5}

    @jax.jit
    def mask():
        model = models.TableEnsemble(KNOTS, 1, **sizes, rngs=nnx.Rngs(0))
        return model._kept_columns(jax.numpy.ones((50, 4, 16)))

    columns = np.split(np.asarray(mask()), [4, 8], axis=2)
    assert all((column == column[..., :1]).all() for column in columns)
    kept = np.stack([column[..., 0] for column in columns]) / 2
    assert set(kept.ravel()) == {0, 1} and 0.4 < kept.mean() < 0.6
    assert 0.4 < (kept[:, :, 0] == kept[:, :, 1]).mean() < 0.6


def test_a_stretch_spans_the_targets_and_its_optimum_is_their_mean():
    y = np.random.default_rng(0).lognormal(5, 1.5, 2000)
    stretch, standard = Stretch(*data.learn_stretch(y)), (y - y.mean()) / y.std()
    z = np.linspace(-9, 9, 4001, dtype=np.float32)
    values = np.asarray(stretch(z)) * y.std() + y.mean()
    assert 0 < values[0] <= y.min() and values[-1] >= y.max()
    slopes = jax.vmap(jax.grad(lambda z: ((stretch(z) - standard) ** 2).mean()))(z)
    assert values[np.abs(slopes).argmin()] == pytest.approx(y.mean(), rel=0.01)
    assert data.learn_stretch(np.log(y)) is None


def test_knots_do_not_all_fall_on_a_common_value():
    gain = np.r_[np.zeros(1900), np.arange(100.0) ** 2]
    table = data.table_from({"gain": gain, "y": gain})
    columns = data.Columns.learn(table, np.arange(2000), ["gain"], "y", data.Kinds(), indexed=True)
    ((values, ranks),) = columns.knots
    assert len(values) == 10 and values[0] == 0 and ranks[0] == pytest.approx(1901 / 4000)


def test_it_learns_from_skewed_numbers_many_categories_and_words(tmp_path, monkeypatch):
    monkeypatch.setattr(_train, "draw_curves", lambda *_: None)
    monkeypatch.setattr(Supervised, "report", lambda *_: {})
    rng, count = np.random.default_rng(0), 3000
    size, town, mood = (
        rng.normal(size=count),
        rng.integers(300, size=count),
        rng.random(count) < 0.5,
    )
    filler = [" ".join(f"w{word}" for word in row) for row in rng.integers(40, size=(count, 4))]
    price = np.exp(size + town % 2 + mood)
    table = {
        "customer_id": rng.integers(200, size=count),
        "size": np.exp(6 * size),
        "town": [f"town {each}" for each in town],
        "note": [f"{a}, {'Lovely' if b else 'awful'}!" for a, b in zip(filler, mood, strict=True)],
        "price": price,
    }
    settings = {"model.hidden": [32], "model.size": 4, "train.epochs": 30}
    run = training.train("table_mlp", settings, data=table, out=tmp_path, quiet=True)
    assert run.task.inputs.unused == ["customer_id"] and run.task.inputs.texts[0].length == 5
    assert len(run.task.inputs.categories[0].categories) > 256
    values = training.load(tmp_path).predict(table).values
    # Without the town or the note, it would be wrong by a factor of 1.6.
    assert values.min() >= 0 and np.median(np.abs(np.log(values / price))) < 0.2
    unseen = run.predict({"size": None, "town": "Atlantis", "note": ""}).values
    assert 0 < unseen[0] < price.max()
    with pytest.raises(ValueError, match=r"Train with model\.kind=mlp"):
        training.export(run, tmp_path / "model.kan")
