"""`fit` with the user's own losses, trees, batches, optimizers and callbacks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from functional_nn import training

X = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
SGD = {"optimizer.name": "sgd", "optimizer.momentum": 0, "optimizer.learning_rate": 0.5}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)


class Linear(nnx.Module):
    def __init__(self, outputs=1):
        self.kernel = nnx.Param(np.full((2, outputs), 0.1, np.float32))
        self.bias = nnx.Param(np.zeros(outputs, np.float32))

    def __call__(self, x):
        return x @ self.kernel[...] + self.bias[...]


class TwoInputs(Linear):
    def __call__(self, x):
        return {"sum": Linear.__call__(self, x["a"] + x["b"][0])[:, 0]}


def fit(model, *data, **options):
    return training.fit(model, *data, quiet=True, **options)


def squared(outputs, y):
    return jnp.square(outputs[:, 0] - y)


def test_a_loss_of_the_whole_batch_sees_no_padding_and_trees_pass_through(tmp_path):
    def spread(outputs, y):
        return jnp.var(outputs["sum"] - y["target"])

    x, y = {"a": X[:7], "b": (X[7:14],)}, {"target": X[:7, 0]}
    model, settings = TwoInputs(), SGD | {"train.epochs": 1}
    gradient = jax.jit(jax.grad(lambda model: spread(model(x), y)))(model).kernel[...]
    run = fit(model, x, y, settings, loss=spread, validation=(x, y), out=tmp_path)
    np.testing.assert_allclose(model.kernel[...], 0.1 - 0.5 * gradient, rtol=1e-5)
    assert run.result["validation"]["loss"] == pytest.approx(float(spread(model(x), y)), rel=1e-5)
    loaded = training.load(tmp_path, TwoInputs())
    np.testing.assert_allclose(loaded.predict(x)["sum"], model(x)["sum"], rtol=1e-5)
    with pytest.raises(ValueError, match="loss="):
        loaded.evaluate(x, y)
    assert training.load(tmp_path, model, loss=spread).evaluate(x, y) == run.result["validation"]


def test_own_metrics_pick_the_best_weights_and_callbacks_stop(tmp_path):
    seen = []

    def watch(evaluation):
        seen.append((evaluation.validation["size"], evaluation.model.kernel[...]))
        if evaluation.epoch == 3:
            evaluation.stop()

    model, settings = Linear(2), SGD | {"train.monitor": "size", "train.tensorboard": True}
    options = {"metrics": {"size": lambda outputs, y: jnp.abs(outputs - 0.1)}, "out": tmp_path}
    with pytest.raises(ValueError, match="rising="):
        fit(model, X, X[:, 0] > 0, settings, **options)
    run = fit(model, X, X[:, 0] > 0, settings, rising=[], callbacks=[watch], **options)
    assert run.result["steps"] == 3 and run.result["validation"]["auc"] == 1
    np.testing.assert_array_equal(model.kernel[...], min(seen, key=lambda pair: pair[0])[1])
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert events.read_bytes().count(b"size/validation") == 3


def test_one_logit_and_a_threshold_survive_saving_and_resuming(tmp_path):
    y = np.where(X[:, 0] > 1, "ill", "well")
    options = {"threshold": "f1", "validation": (X, y), "out": tmp_path}
    run = fit(Linear(), X, y, SGD | {"train.epochs": 2}, **options)
    loaded = training.load(tmp_path, Linear())
    labels, chances, _ = loaded.predict(X)
    np.testing.assert_array_equal(labels == "ill", chances[:, 0] > loaded.task.head.threshold)
    assert (labels == "ill").sum() > 3 * (chances[:, 0] > 0.5).sum()
    assert (labels == y).mean() == run.result["validation"]["accuracy"]
    assert fit(Linear(), X, y, SGD | {"train.epochs": 2}, resume=True, **options).task == run.task


def test_several_labels_at_once_are_not_a_regression():
    model, y = Linear(2), (X > 0).astype(int)
    run = fit(model, X, y, SGD | {"train.epochs": 20}, validation=(X, y))
    logits = np.float64(model(X))
    want = (np.logaddexp(0, logits) - y * logits).mean()
    assert run.result["validation"]["loss"] == pytest.approx(want, rel=1e-5)
    assert (run.predict(X).labels == y).mean() == run.result["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_class_for_each_position_leaves_out_negative_targets(outputs):
    x = X.reshape(12, 5, 2)
    y = np.where(x[..., 1] > 1, -1, x[..., 0] > 0)
    run = fit(Linear(outputs), x, y, SGD, validation=(x, y), task="classification")
    labels, metrics = run.predict(x).labels.reshape(y.shape), run.result["validation"]
    assert metrics["accuracy"] == (labels == y)[y >= 0].mean() > 0.9
    either = ((labels == 1) | (y == 1))[y >= 0].sum()
    assert metrics["iou"] == ((labels == 1) & (y == 1)).sum() / either
    with pytest.raises(ValueError, match="from 0 to 255"):
        run.evaluate(x, 255 * (y > 0))


def test_batches_resume_exactly_with_any_optimizer(tmp_path):
    def batches(epoch):
        for rows in np.random.default_rng(epoch).permutation(60).reshape(4, 15):
            yield X[rows], X[rows] @ np.float32([1, -2])

    def train(folder, **options):
        parts = optax.trace(0.5), optax.add_noise(0.01, 0.5, 0), optax.sgd(0.1, 0.3)
        settings = {"train.epochs": 3, "train.eval_every": 3}
        options |= {"loss": squared, "optimizer": optax.chain(*parts), "out": tmp_path / folder}
        return fit(Linear(), batches, settings=settings, **options)

    whole = train("whole")
    assert train("cut", callbacks=[lambda now: now.step == 6 and now.stop()]).result["steps"] == 6
    resumed = train("cut", resume=True)
    assert resumed.result["steps"] == 12
    np.testing.assert_array_equal(resumed.model.kernel[...], whole.model.kernel[...])
    np.testing.assert_allclose(whole.model.kernel[:, 0], [1, -2], atol=0.3)


def test_an_endless_iterator_trains_a_classifier_for_so_many_steps():
    def endless():
        while True:
            yield [X, (X[:, 0] > 0).astype(int)]

    with pytest.raises(ValueError, match=r"train\.steps"):
        fit(Linear(2), endless())
    held_out = [(X[:30], (X[:30, 0] > 0) * 1), (X[30:], (X[30:, 0] > 0) * 1)]
    run = fit(Linear(2), endless(), settings=SGD | {"train.steps": 9}, validation=held_out)
    accuracy = (run.predict(X).labels == (X[:, 0] > 0)).mean()
    assert run.result["steps"] == 9 and run.result["validation"]["accuracy"] == accuracy > 0.9


def test_an_optimizer_that_searches_along_a_line():
    model, y = Linear(), X @ np.float32([1, -2])
    fit(model, X, y, {"train.epochs": 6}, loss=squared, optimizer=optax.lbfgs(), validation=0)
    np.testing.assert_allclose(model.kernel[:, 0], [1, -2], atol=1e-3)


def test_frozen_parts_keep_their_weights_and_statistics_and_get_no_optimizer_state(tmp_path):
    norm = nnx.BatchNorm(2, scale_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model, settings = nnx.Sequential(norm, Linear()), {"train.average": 0.9}
    fit(model, X, X[:, 0], settings | {"train.freeze": ["layers.0"]}, out=tmp_path)
    assert (norm.scale[...] == 1).all() and not norm.mean[...].any()
    assert (model.layers[1].kernel[...] != 0.1).all()
    kept = [name for name in load_file(tmp_path / "checkpoint.safetensors") if "optimizer" in name]
    assert "optimizer/mu/layers.1.kernel" in kept and not any("layers.0" in name for name in kept)
    with pytest.raises(ValueError, match="Cannot freeze 'body'"):
        fit(model, X, X[:, 0], {"train.freeze": ["body"]})


def test_precision_reaches_the_training_step_alone():
    seen = set()

    def loss(outputs, y):
        seen.add((len(y), jax.default_matmul_precision.value))
        return squared(outputs, y)

    fit(Linear(), X, X[:, 0], {"train.precision": "bfloat16", "train.epochs": 1}, loss=loss)
    assert seen == {(54, "bfloat16"), (6, None)}


def test_errors_name_pythons_arguments(tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"out": tmp_path}, "another folder for out="),
        ({"validation": 0.6, "test": 0.6}, "Lower validation and test"),
        ({"validation": 2}, "^validation = 2"),
        ({"threshold": "f1"}, "^threshold does not apply"),
        ({"loss": lambda outputs, y: outputs.T}, r"loss returned shape \(1, 54\)"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            fit(Linear(), X, X[:, 0], **options)
