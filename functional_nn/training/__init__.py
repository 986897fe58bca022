"""Configs, the training loop, checkpoints and reports."""

from functional_nn._shipped import shipped_configs
from functional_nn.training._export import export
from functional_nn.training._fit import fit
from functional_nn.training._kann_run import load_kann
from functional_nn.training._run import Run, load
from functional_nn.training._train import train
from functional_nn.training.config._config import Config
from functional_nn.training.config._config_file import (
    config_text,
    parse_setting,
    read_config,
    split_setting,
)
from functional_nn.training.engine._additions import Evaluation
from functional_nn.training.reports._display import Display

__all__ = [
    "Config",
    "Display",
    "Evaluation",
    "Run",
    "config_text",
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
