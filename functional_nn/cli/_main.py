"""The command line's arguments, and how it reports errors."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from functional_nn._wording import in_command
from functional_nn.cli import _commands as commands
from functional_nn.cli._errors import EXPECTED_ERRORS, describe_error
from functional_nn.cli._process import tune_process

_TRAIN_EXAMPLES = """examples:
  fnn train table_mlp data.path=houses.csv data.target=price --out runs/houses
  fnn train images_cnn data.path=photos train.epochs=10 optimizer.learning_rate=0.001
  fnn train runs/houses --resume
`fnn configs NAME` prints a config with all of its keys."""


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="fnn", description="Train neural networks and use them.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(metavar="COMMAND")

    def command(function: commands.Command) -> argparse.ArgumentParser:
        summary = function.__doc__
        subparser = subparsers.add_parser(function.__name__, help=summary, description=summary)
        subparser.add_argument("--traceback", action="store_true", help="show an error in full")
        subparser.set_defaults(command=function)
        return subparser

    def command_on_model(function: commands.Command) -> argparse.ArgumentParser:
        subparser = command(function)
        subparser.add_argument(
            "model", metavar="MODEL", type=Path, help="a run's folder, or a KANN or rspamd file"
        )
        subparser.add_argument("--pca", metavar="FILE", type=Path, help="rspamd's PCA matrix")
        subparser.add_argument(
            "--norm-stats", metavar="FILE", type=Path, help="rspamd's normalisation"
        )
        return subparser

    train = command(commands.train)
    train.epilog, train.formatter_class = _TRAIN_EXAMPLES, argparse.RawDescriptionHelpFormatter
    train.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        help="a TOML file, a run's folder, or a name from `fnn configs` (default: digits_cnn)",
    )
    train.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="such as train.epochs=3")
    train.add_argument("--out", metavar="DIR", help="a new or empty folder (default: runs/CONFIG)")
    train.add_argument("--resume", action="store_true", help="continue the run in that folder")
    several = train.add_argument_group("several processes")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num-processes", metavar="N", type=int, help="how many there are")
    several.add_argument("--process-id", metavar="I", type=int, help="this one's number, from 0")
    several.add_argument("--listen", metavar="ADDRESS", help="this one's address for the others")
    several.add_argument(
        "--distributed", action="store_true", help="take N and I from Slurm, Open MPI or the like"
    )

    evaluate = command(commands.evaluate)
    evaluate.add_argument("model", metavar="DIR", type=Path, help="a run's folder")
    evaluate.add_argument(
        "inputs", metavar="INPUT", nargs="*", help="labelled data (default: the run's test split)"
    )

    predict = command_on_model(commands.predict)
    predict.add_argument(
        "inputs", metavar="INPUT", nargs="*", help="files or folders like those it was trained on"
    )
    predict.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="an option of the task"
    )
    predict.add_argument(
        "--probabilities", action="store_true", help="print every class's, under a header"
    )
    predict.add_argument(
        "--keep", metavar="COLUMN", action="append", default=[], help="copy a column of the input"
    )
    predict.add_argument("--out", metavar="FILE", type=Path, help="write .csv, .tsv or .parquet")
    predict.add_argument("--embed", action="store_true", help="give each example's vector instead")
    for subparser in (evaluate, predict):
        subparser.add_argument(
            "--precision",
            choices=("float32", "bfloat16", "int8"),
            default="float32",
            help="of the products; the narrower ones are faster",
        )

    command_on_model(commands.summary)

    export = command_on_model(commands.export)
    export.add_argument(
        "file", metavar="FILE", type=Path, help="ending in .onnx, .stablehlo, .kan or .zst"
    )
    for subparser in (predict, export):
        subparser.add_argument(
            "--overwrite", action="store_true", help="replace a file that exists"
        )

    command(commands.configs).add_argument(
        "name", metavar="NAME", nargs="?", help="a config to print, with every default"
    )
    return parser, subparsers.choices


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs ``fnn``, and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser, subparsers = _parsers()
    if arguments and arguments[0] in subparsers:
        # Lets KEY=VALUE follow --out, which only a parser without subcommands can do.
        subparser = subparsers[arguments[0]]
        options, unknown = subparser.parse_known_intermixed_args(arguments[1:])
        if unknown:
            advice = ". Settings are KEY=VALUE, such as train.epochs=3" * (arguments[0] == "train")
            subparser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    elif parser.parse_args(arguments).version:
        from importlib.metadata import version

        print(f"functional-nn {version('functional-nn')}")
        return 0
    else:
        parser.print_help()
        return 0
    tune_process()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For a config that names the user's own module.
    wording = in_command.set(True)
    try:
        options.command(options)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except EXPECTED_ERRORS as error:
        if options.traceback:
            raise
        print(f"fnn: {describe_error(error)}", file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        in_command.reset(wording)
    return 0
