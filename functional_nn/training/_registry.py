"""Every kind of data, model and task that a config or a saved run can name."""

from functional_nn.training import (
    _array_data,
    _kann,
    _networks,
    _pretrained,
    _reconstruction,
    _supervised,
    _text,
    _translation,
    _trees,
)
from functional_nn.training._task import DataConfig, ModelConfig, Task

DATA: list[type[DataConfig]] = [
    _array_data.TableData,
    _array_data.ImageData,
    _text.TextData,
    _trees.TreeData,
    _translation.ParallelData,
    _kann.KannData,
]

MODELS: list[type[ModelConfig]] = [
    _networks.MLPConfig,
    _networks.CNNConfig,
    _networks.ResNetConfig,
    _networks.SqueezeNetConfig,
    _networks.AutoencoderConfig,
    _networks.VAEConfig,
    _text.CharacterRNNConfig,
    _trees.TreeLSTMConfig,
    _translation.GRUTranslatorConfig,
    _translation.TransformerConfig,
    _pretrained.PretrainedResNetConfig,
    _kann.KannConfig,
    _networks.ModuleConfig,
]

TASKS: list[type[Task]] = [
    _supervised.Classification,
    _supervised.Regression,
    _reconstruction.Reconstruction,
    _text.NextCharacter,
    _trees.TreeLabelling,
    _translation.Translation,
    _kann.KannTask,
]
