"""Every kind of data, model and task that a config or a saved run can name."""

from functional_nn.training.tasks._task import DataConfig, ModelConfig, Task
from functional_nn.training.tasks.arrays import (
    _data,
    _networks,
    _pretrained,
    _reconstruction,
    _supervised,
    _table_data,
    _table_task,
)
from functional_nn.training.tasks.finetuning import _photographs, _sentences
from functional_nn.training.tasks.given import _positions, _tasks
from functional_nn.training.tasks.kann import _kann
from functional_nn.training.tasks.sequences import _text, _translation, _trees

DATA: list[type[DataConfig]] = [
    _table_data.TableData,
    _data.ImageData,
    _photographs.PhotographData,
    _sentences.SentenceData,
    _text.TextData,
    _trees.TreeData,
    _translation.ParallelData,
    _kann.KannData,
]

MODELS: list[type[ModelConfig]] = [
    _networks.MLPConfig,
    _networks.TableEnsembleConfig,
    _networks.CNNConfig,
    _networks.ResNetConfig,
    _networks.SqueezeNetConfig,
    _networks.AutoencoderConfig,
    _networks.VAEConfig,
    _text.CharacterRNNConfig,
    _text.DecoderConfig,
    _trees.TreeLSTMConfig,
    _translation.GRUTranslatorConfig,
    _translation.TransformerConfig,
    _pretrained.PretrainedResNetConfig,
    _photographs.VisionConfig,
    _sentences.EncoderConfig,
    _kann.KannConfig,
    _networks.ModuleConfig,
]

TASKS: list[type[Task]] = [
    _supervised.SupervisedArrays,
    _table_task.SupervisedTable,
    _reconstruction.Reconstruction,
    _text.NextCharacter,
    _trees.TreeLabelling,
    _translation.Translation,
    _photographs.PhotographTask,
    _sentences.TextTask,
    _kann.KannTask,
    _tasks.OwnLoss,
    _tasks.GivenWithHead,
    _positions.PositionClasses,
]
