"""One function a command. Each docstring is its help, and each imports what it needs."""

import json
import sys
import typing
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from os.path import isfile
from pathlib import Path

from functional_nn._shipped import shipped_configs
from functional_nn.cli._process import limit_cores

Command = Callable[[Namespace], None]

_LINES_A_WRITE = 4096  # Standard output may be unbuffered.


def train(options: Namespace) -> None:
    """Train a model from a config."""
    from functional_nn import training
    from functional_nn.cli._cluster import joined
    from functional_nn.cli._programs import kept_programs

    config, overrides = options.config or "digits_cnn", options.overrides
    if "=" in config and not config.endswith(".toml"):
        config, overrides = "digits_cnn", [config, *overrides]
    if threads := training.read_config(config, overrides).threads:
        limit_cores(threads, options.process_id)
    cluster = (options.coordinator, options.num_processes, options.process_id, options.listen)
    with ExitStack() as stack:
        if options.distributed or any(setting is not None for setting in cluster):
            stack.enter_context(joined(*cluster))
        else:
            stack.enter_context(kept_programs(config))
        training.train(config, overrides, out=options.out, resume=options.resume)


def evaluate(options: Namespace) -> None:
    """Print a trained model's metrics, as JSON."""
    from functional_nn import training
    from functional_nn.cli._programs import kept_programs

    with kept_programs(str(options.model)), training.Display(stderr=True) as display:
        display.stage("Reading the data")
        metrics = training.load(options.model).evaluate(*options.inputs)
    print(json.dumps(metrics, indent=2))


def predict(options: Namespace) -> None:
    """Print a trained model's predictions, one a line."""
    from functional_nn.cli._programs import kept_programs

    with kept_programs(str(options.model)):
        _predict(options)


def _predict(options: Namespace) -> None:
    from functional_nn import training

    run = _open(options)
    known = typing.get_type_hints(run.task.predict, include_extras=True)
    known = {name: known[name] for name in run.task.predict.__kwdefaults__ or ()}
    settings = {}
    for key, text in map(training.split_setting, options.set):
        if key not in known:
            raise ValueError(f"--set {key}: this run's options are: {', '.join(known) or 'none'}.")
        settings[key] = training.parse_setting(key, text, known[key])
    lines = run.task.format_probabilities if options.probabilities else run.task.format
    # To a task on text, a string is the text itself.
    inputs = [Path(given) if isfile(given) else given for given in options.inputs]
    with training.Display(stderr=True) as display:
        display.stage("Predicting")
        predictions = run.predict(*inputs, **settings)
    remaining = iter(lines(predictions))
    while block := list(islice(remaining, _LINES_A_WRITE)):
        sys.stdout.write("\n".join(block) + "\n")
    sys.stdout.flush()


def summary(options: Namespace) -> None:
    """Print a trained model's task, layers and results."""
    run = _open(options)
    print(run.summary() if run.folder else run.model.summary())


def export(options: Namespace) -> None:
    """Write a trained model as StableHLO or as a KANN file, and describe its input and output."""
    from functional_nn import training

    description = training.export(_open(options), options.file, overwrite=options.overwrite)
    print(json.dumps(description, indent=2, ensure_ascii=False))


def configs(options: Namespace) -> None:
    """List the shipped configs, or print one."""
    if options.name:
        from functional_nn import training

        print(training.config_text(training.read_config(options.name)).decode(), end="")
        return
    for name, path in shipped_configs().items():
        print(f"{name:24}{path.read_text().partition(chr(10))[0].lstrip('# ')}")


def _open(options: Namespace) -> typing.Any:
    """The run in a folder, or a KANN or rspamd model in a file."""
    from functional_nn import training

    path = options.model
    if path.suffix == ".safetensors":
        raise ValueError(f"Give the run's whole folder, {path.parent}, rather than its weights.")
    if path.is_file():
        if any(Path(given, "task.json").exists() for given in getattr(options, "inputs", ())):
            raise ValueError("The run's folder comes first: fnn predict DIR INPUT")
        return training.load_kann(path, pca=options.pca, norm_stats=options.norm_stats)
    if options.pca or options.norm_stats:
        raise ValueError(f"--pca and --norm-stats go with a model file, and {path} is not one.")
    return training.load(path)
