"""Configs, overrides, and the optimizers that they describe."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from functional_nn.training import read_config, shipped_configs
from functional_nn.training.config._config_file import config_text
from functional_nn.training.config._optimizer import OptimizerConfig


@pytest.mark.parametrize("name", shipped_configs())
def test_a_resolved_config_reads_back_the_same(tmp_path, name):
    (tmp_path / "config.toml").write_bytes(config_text(read_config(name)))
    assert read_config(tmp_path) == read_config(name)


def test_a_config_as_people_save_it(tmp_path):
    text = shipped_configs()["digits_cnn"].read_text().replace("[train]", "[ Train ]")
    text = text.replace("epochs", "Epochs").replace('"cosine"', '"Cosine"').replace("\n", "\r\n")
    (tmp_path / "mine.toml").write_bytes(text.encode("utf-8-sig"))
    assert read_config(tmp_path / "mine.toml") == read_config("digits_cnn")


def test_overrides_take_the_type_of_their_key():
    typed = ["data.path=2024", "data.target=unit price", "data.ignore=id, 2nd", "model.hidden=8"]
    typed += ["optimizer.learning_rate=1", "optimizer.eps=1e-6", "train.keep_best=False"]
    config = read_config("table_mlp", typed)
    assert (config.data.path, config.data.target) == (Path.cwd() / "2024", "unit price")
    assert (config.data.ignore, config.model.hidden) == (("id", "2nd"), (8,))
    assert (config.optimizer.learning_rate, config.optimizer.eps) == (1.0, 1e-6)
    assert config.train.keep_best is False
    assert read_config("digits_cnn", {"model.kind": "mlp"}).model.hidden == (128, 128)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Unknown key train.epoch. Did you mean train.epochs?"),
        ("batch_size=3", "Did you mean train.batch_size?"),
        ("train.learning_rate=0.1", "Did you mean optimizer.learning_rate?"),
        ("optimizer.lr=0.1", "Did you mean optimizer.learning_rate?"),
        ("train.epochs=many", "train.epochs = 'many': expected int, got str."),
        ("train.batch_size=0", "train.batch_size = 0: expected int >= 1."),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate = nan"),
        ("optimizer.name=lion", "optimizer.name = 'lion': choose from sgd, adam,"),
        ("data.name=mnst", "data.name = 'mnst': choose from digits, mnist,"),
        ("model.kind=vgg", "model.kind = 'vgg': choose from mlp, table_ensemble, cnn,"),
        ("version=2", "version = 2: choose from 1."),
        ("epochs", "Write KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_a_one_line_error(override, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        read_config("digits_cnn", [override])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("schedule", "want"),
    [
        ("constant", [1, 1]),
        ("linear", [0.625, 0.25]),
        ("cosine", [0.625, 0.25]),
        ("exponential", [0.5, 0.25]),
        ("inverse_sqrt", [3**-0.5, 5**-0.5]),
    ],
)
def test_schedules_warm_up_and_then_decay(schedule, want):
    section = OptimizerConfig(learning_rate=1, schedule=schedule, warmup=0.2, final_fraction=0.25)
    rates = jax.jit(section.learning_rates(100))(np.array([0, 20, 60, 100]))
    np.testing.assert_allclose(rates, [0.05, 1, *want], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"name": "sgd"}, [3, -4]),
        ({"name": "sgd", "clip_value": 3.5}, [3, -3.5]),
        ({"name": "sgd", "clip_norm": 1.0}, [0.6, -0.8]),
        ({"name": "sgd", "weight_decay": 0.5}, [4, -4]),
        ({"name": "adam", "weight_decay": 0.5}, [1, -1]),
        ({"name": "adamw", "weight_decay": 0.5}, [2, -1]),
        ({"name": "rmsprop"}, [10**0.5, -(10**0.5)]),
        ({"name": "adagrad"}, [3 / 9.1**0.5, -4 / 16.1**0.5]),
    ],
)
def test_the_first_update_of_each_optimizer(settings, want):
    optimizer = OptimizerConfig(learning_rate=1, **settings).build(10)
    parameters = [np.full((1, 1), 2, np.float32), np.full(1, 2, np.float32)]  # Kernel and bias.
    gradients = [np.full((1, 1), 3, np.float32), np.full(1, -4, np.float32)]
    step = jax.jit(lambda p: optimizer.update(gradients, optimizer.init(p), p)[0])
    np.testing.assert_allclose([-update.item() for update in step(parameters)], want, rtol=1e-4)
