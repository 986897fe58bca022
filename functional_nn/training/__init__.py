"""Configs, the training loop, checkpoints and reports."""

from functional_nn.training._config import Config
from functional_nn.training._config_file import (
    parse_setting,
    read_config,
    shipped_configs,
    split_setting,
)
from functional_nn.training._export import export
from functional_nn.training._kann_run import load_kann
from functional_nn.training._run import Run, load
from functional_nn.training._train import fit, train

__all__ = [
    "Config",
    "Run",
    "export",
    "fit",
    "load",
    "load_kann",
    "parse_setting",
    "read_config",
    "shipped_configs",
    "split_setting",
    "train",
]
