"""One function a command. Each docstring is its help, and each imports what it needs."""

import json
import typing
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from functional_nn._shipped import shipped_configs
from functional_nn.cli._process import import_training, limit_cores

Command = Callable[[Namespace], None]


def train(options: Namespace) -> None:
    """Train a model from a config."""
    training = import_training()
    from functional_nn.cli._cluster import Cluster, joined
    from functional_nn.cli._programs import kept_programs

    config, overrides = options.config or "digits_cnn", options.overrides
    if "=" in config and not config.endswith(".toml"):
        config, overrides = "digits_cnn", [config, *overrides]
    cluster = Cluster(
        options.coordinator, options.num_processes, options.process_id, options.listen
    )
    if is_one_of_several := options.distributed or any(each is not None for each in cluster):
        cluster = cluster.numbered()
    if threads := training.read_config(config, overrides).threads:
        limit_cores(threads, cluster.process)
    with ExitStack() as stack:
        if is_one_of_several:
            stack.enter_context(joined(cluster))
        else:
            stack.enter_context(kept_programs(config))
        training.train(config, overrides, out=options.out, resume=options.resume)


def evaluate(options: Namespace) -> None:
    """Print a trained model's metrics, as JSON."""
    training = import_training()
    from functional_nn.cli._programs import kept_programs

    with kept_programs(str(options.model)), training.Display(stderr=True) as display:
        display.stage("Reading the data")
        metrics = training.load(options.model).evaluate(
            *options.inputs, precision=options.precision
        )
    print(json.dumps(metrics, indent=2))


def predict(options: Namespace) -> None:
    """Print a trained model's predictions, one a line."""
    import_training()
    from functional_nn.cli._predict import predict
    from functional_nn.cli._programs import kept_programs

    with kept_programs(str(options.model)):
        predict(_open(options), options)


def summary(options: Namespace) -> None:
    """Print a trained model's task, layers and results."""
    run = _open(options)
    print(run.summary() if run.folder else run.model.summary())


def export(options: Namespace) -> None:
    """Write a trained model as ONNX, StableHLO or a KANN file, and describe its interface."""
    training = import_training()

    description = training.export(_open(options), options.file, overwrite=options.overwrite)
    print(json.dumps(description, indent=2, ensure_ascii=False))


def configs(options: Namespace) -> None:
    """List the shipped configs, or print one."""
    if options.name:
        training = import_training()

        print(training.config_text(training.read_config(options.name)).decode(), end="")
        return
    for name, path in shipped_configs().items():
        print(f"{name:24}{path.read_text().partition(chr(10))[0].lstrip('# ')}")


def _open(options: Namespace) -> typing.Any:
    """The run in a folder, or a KANN or rspamd model in a file."""
    training = import_training()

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
