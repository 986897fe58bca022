"""A model file, opened as a run."""

from pathlib import Path

from functional_nn import kann
from functional_nn.training._run import Run
from functional_nn.training.config._config_file import read_config
from functional_nn.training.tasks.kann._kann import KannTask


def load_kann(
    path: str | Path, *, pca: str | Path | None = None, norm_stats: str | Path | None = None
) -> Run:
    """A KANN or rspamd model with a run's `predict`, which reads files of raw numbers."""
    model = kann.load(path, pca=pca, norm_stats=norm_stats)
    # A file does not say how long its sequences are.
    task = KannTask(() if model.is_recurrent else model.input_shape)
    return Run(read_config(None), task, model, None, {})
