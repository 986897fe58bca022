"""``fnn predict``: from its arguments to lines or a file."""

import sys
import typing
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import islice
from os.path import isfile
from pathlib import Path
from typing import Any

from functional_nn import training
from functional_nn._wording import exists
from functional_nn.training.reports._lines import after_files, as_cells, number_lines
from functional_nn.training.reports._tables import cell_texts, check_table_path, write_table

_LINES_A_WRITE = 4096  # Standard output may be unbuffered.


def predict(run: training.Run, options: Namespace) -> None:
    """Prints the predictions, or writes them to ``--out``."""
    broken = []

    def report(error: ValueError) -> None:
        broken.append(error)
        print(f"fnn: {error}", file=sys.stderr)

    settings = _task_settings(run, options.set)
    settings |= {"precision": options.precision, "on_broken": report}
    if options.embed and (options.probabilities or options.set):
        raise ValueError("--embed gives vectors, so it takes neither --probabilities nor --set.")
    if options.out:
        check_table_path(options.out)
        if options.out.exists() and not options.overwrite:
            raise exists(options.out)
    # To a task on text, a string is the text itself.
    inputs = [Path(given) if isfile(given) else given for given in options.inputs]
    lines: Iterator[str] = iter(())
    with training.Display(stderr=True) as display:
        display.stage("Predicting")
        if options.out:
            table = run.tabulate(*inputs, keep=options.keep, embed=options.embed, **settings)
            write_table(table, options.out)
        else:
            lines = iter(_lines(run, inputs, options, settings))
    while block := list(islice(lines, _LINES_A_WRITE)):
        sys.stdout.write("\n".join(block) + "\n")
    sys.stdout.flush()
    if broken:
        raise ValueError(f"Left out {len(broken):,} broken image{'s' * (len(broken) > 1)}.")


def _task_settings(run: training.Run, texts: list[str]) -> dict[str, Any]:
    known = typing.get_type_hints(run.task.predict, include_extras=True)
    known = {name: known[name] for name in run.task.predict.__kwdefaults__ or ()}
    settings = {}
    for key, text in map(training.split_setting, texts):
        if key not in known:
            raise ValueError(f"--set {key}: this run's options are: {', '.join(known) or 'none'}.")
        settings[key] = training.parse_setting(key, text, known[key])
    return settings


def _lines(
    run: training.Run, inputs: list[Any], options: Namespace, settings: dict[str, Any]
) -> Iterable[str]:
    opened, kept = run.keep_columns(inputs, options.keep)
    if options.embed:
        vectors, files = run.embed(*opened, **settings)
        lines = after_files(files, number_lines(vectors, ".6g"))
    else:
        as_lines = run.task.format_probabilities if options.probabilities else run.task.format
        lines = as_lines(run.predict(*opened, **settings))
    if not kept:
        return lines
    cells = [
        as_cells([name] * options.probabilities + cell_texts(column).to_pylist())
        for name, column in kept.items()
    ]
    return map("\t".join, zip(*cells, lines, strict=True))
