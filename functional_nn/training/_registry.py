"""Every kind of data, model and task that a config or a saved run can name."""

from functional_nn.training._task import DataConfig, ModelConfig, Task

DATA: list[type[DataConfig]] = []

MODELS: list[type[ModelConfig]] = []

TASKS: list[type[Task]] = []
