"""Every kind of data, model and task that a config or a saved run can name."""

from functional_nn.training import _array_data, _networks, _reconstruction, _supervised
from functional_nn.training._task import DataConfig, ModelConfig, Task

DATA: list[type[DataConfig]] = [
    _array_data.TableData,
    _array_data.ImageData,
]

MODELS: list[type[ModelConfig]] = [
    _networks.MLPConfig,
    _networks.CNNConfig,
    _networks.ResNetConfig,
    _networks.SqueezeNetConfig,
    _networks.AutoencoderConfig,
    _networks.VAEConfig,
    _networks.ModuleConfig,
]

TASKS: list[type[Task]] = [
    _supervised.Classification,
    _supervised.Regression,
    _reconstruction.Reconstruction,
]
