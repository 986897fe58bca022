"""One function a command. Each docstring is its help, and each imports what it needs."""

import json
import sys
import typing
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack

from functional_nn.cli._process import limit_cores

Command = Callable[[Namespace], None]


def train(options: Namespace) -> None:
    """Train a model from a config."""
    from functional_nn import training
    from functional_nn.cli._cluster import joined

    config, overrides = options.config, options.overrides
    if "=" in config and not config.endswith(".toml"):
        config, overrides = "digits_cnn", [config, *overrides]
    if threads := training.read_config(config, overrides).threads:
        limit_cores(threads, options.process_id)
    cluster = (options.coordinator, options.num_processes, options.process_id, options.listen)
    with ExitStack() as stack:
        if options.distributed or any(setting is not None for setting in cluster):
            stack.enter_context(joined(*cluster))
        training.train(config, overrides, out=options.out, resume=options.resume)


def evaluate(options: Namespace) -> None:
    """Print a trained model's metrics, as JSON."""
    from functional_nn import training

    print(json.dumps(training.load(options.model).evaluate(*options.inputs), indent=2))


def predict(options: Namespace) -> None:
    """Print a trained model's predictions, one a line."""
    from functional_nn import training

    run = _open(options)
    known = typing.get_type_hints(run.task.predict, include_extras=True)
    known = {name: known[name] for name in run.task.predict.__kwdefaults__ or ()}
    settings = {}
    for key, text in map(training.split_setting, options.set):
        if key not in known:
            raise ValueError(f"--set {key}: this run's options are: {', '.join(known) or 'none'}.")
        settings[key] = training.parse_setting(key, text, known[key])
    predictions = run.predict(*options.inputs, **settings)
    sys.stdout.writelines(f"{line}\n" for line in run.task.format(predictions))
    sys.stdout.flush()


def summary(options: Namespace) -> None:
    """Print a trained model's task, layers and results."""
    if options.model.is_file():
        from functional_nn import kann

        print(kann.load(options.model, pca=options.pca).summary())
    else:
        print(_open(options).summary())


def export(options: Namespace) -> None:
    """Write a trained model as StableHLO or as a KANN file, and describe its input and output."""
    from functional_nn import training

    description = training.export(_open(options), options.file, overwrite=options.overwrite)
    print(json.dumps(description, indent=2))


def configs(options: Namespace) -> None:
    """List the shipped configs."""
    from functional_nn import training

    for name, path in training.shipped_configs().items():
        print(f"{name:24}{path.read_text().partition(chr(10))[0].lstrip('# ')}")


def _open(options: Namespace) -> typing.Any:
    """The run in a folder, or a KANN or rspamd model in a file."""
    from functional_nn import training

    if options.model.is_file():
        return training.load_kann(options.model, pca=options.pca)
    if options.pca:
        raise ValueError(f"--pca goes with a model file, and {options.model} is not one.")
    return training.load(options.model)
