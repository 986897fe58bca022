"""Starts each ``python -m MODULE ...`` that it is given, and stops it before it measures anything.

It is a process of its own, because benchmarks set up threads and variables as they are imported.
"""

import argparse
import runpy
import shlex
import sys
from unittest import mock

ONLY_IN_THE_BENCH_EXTRA = ("catboost", "ctranslate2", "ncnn")


class Parsed(Exception):
    """The benchmark has accepted its arguments."""


def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
    parse(parser)
    raise Parsed


def start(command):
    sys.argv = shlex.split(command, comments=True)[2:]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except Parsed:
        return
    raise AssertionError(f"{command} parses no arguments.")


if __name__ == "__main__":
    sys.modules.update({name: mock.MagicMock() for name in ONLY_IN_THE_BENCH_EXTRA})
    argparse.ArgumentParser.parse_args = parse_and_stop
    for command in sys.argv[1:]:
        print(command, file=sys.stderr)
        start(command)
