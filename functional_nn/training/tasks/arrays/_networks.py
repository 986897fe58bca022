"""The ``[model]`` sections of the networks for tables and images, and of users' own modules."""

import importlib
import inspect
import itertools
import math
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import msgspec
from flax import nnx
from msgspec.structs import asdict

from functional_nn import models
from functional_nn.data import Splits
from functional_nn.models._resnet import Stem
from functional_nn.training.tasks._task import Fraction, ModelConfig, Positive, Task
from functional_nn.training.tasks.arrays._reconstruction import Reconstruction
from functional_nn.training.tasks.arrays._supervised import SupervisedArrays
from functional_nn.training.tasks.arrays._table_data import TableData
from functional_nn.training.tasks.arrays._table_task import SupervisedTable

_Widths = tuple[Positive, ...]


class _Predictor(ModelConfig, frozen=True):
    tasks: ClassVar[tuple[type[Task], ...]] = (SupervisedArrays,)

    def image_shape(self, task: SupervisedArrays) -> tuple[int, ...]:
        if len(task.input_shape) != 3:
            raise ValueError(
                f"model.kind = {self.__struct_config__.tag!r} needs images, but the examples have "
                f"shape {task.input_shape}. Set data.shape = [height, width, channels], "
                'or use model.kind = "mlp".'
            )
        return task.input_shape


class MLPConfig(_Predictor, frozen=True, tag="mlp"):
    """The options of :class:`models.MLP`."""

    hidden: _Widths = (128, 128)
    activation: str = "relu"
    dropout: Fraction = 0.0

    def build(self, task: SupervisedArrays, rngs: nnx.Rngs) -> nnx.Module:
        return models.MLP(task.input_shape, task.outputs, **asdict(self), rngs=rngs)


class TableEnsembleConfig(_Predictor, frozen=True, tag="table_ensemble"):
    """The options of :class:`models.TableEnsemble`."""

    size: Positive = 8
    hidden: _Widths = (192, 192)
    embedding: Positive = 4
    activation: str = "relu"
    dropout: Fraction = 0.1
    column_dropout: Fraction | None = None

    def prepare(self, data: Any, seed: int, saved: Any = None, **given: Any) -> tuple[Task, Splits]:
        encoding = {"indexed": True} if isinstance(data, TableData) else {}
        return data.prepare(seed, saved, **encoding, **given)

    def build(self, task: SupervisedArrays, rngs: nnx.Rngs) -> nnx.Module:
        columns = task.inputs if isinstance(task, SupervisedTable) else None
        count = len(columns.features) if columns else math.prod(task.input_shape)
        options = asdict(self)
        if self.column_dropout is None:
            # Many columns can stand in for each other. A regression needs the exact values of all.
            options["column_dropout"] = 0.15 * (count >= 30 and task.problem != "regression")
        build = partial(models.TableEnsemble, outputs=task.outputs, **options, rngs=rngs)
        if columns is None:
            return build(numbers=count)
        return build(
            numbers=columns.knots,
            categories=[len(column.categories) for column in columns.categories],
            texts=[(len(column.vocabulary), column.length) for column in columns.texts],
            stretch=columns.stretch,
        )


class CNNConfig(_Predictor, frozen=True, tag="cnn"):
    """The options of :class:`models.CNN`."""

    channels: tuple[Positive | _Widths, ...] = (32, 64)
    window: Positive = 3
    batch_norm: bool = False
    global_pool: bool = False
    hidden: _Widths = (128,)
    dropout: Fraction = 0.0

    def build(self, task: SupervisedArrays, rngs: nnx.Rngs) -> nnx.Module:
        return models.CNN(self.image_shape(task), task.outputs, **asdict(self), rngs=rngs)


class ResNetConfig(_Predictor, frozen=True, tag="resnet"):
    """The options of :class:`models.ResNet`."""

    widths: _Widths = (64, 128, 256, 512)
    blocks: _Widths = (2, 2, 2, 2)
    stem: Stem = "imagenet"

    def build(self, task: SupervisedArrays, rngs: nnx.Rngs) -> nnx.Module:
        return models.ResNet(self.image_shape(task)[-1], task.outputs, **asdict(self), rngs=rngs)


class SqueezeNetConfig(_Predictor, frozen=True, tag="squeezenet"):
    """The options of :class:`models.SqueezeNet`."""

    stem: Positive = 64
    widths: tuple[Annotated[int, msgspec.Meta(gt=1)], ...] = (128, 256, 384)
    fires: Positive = 2
    squeeze: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.125
    dropout: Fraction = 0.0

    def build(self, task: SupervisedArrays, rngs: nnx.Rngs) -> nnx.Module:
        return models.SqueezeNet(self.image_shape(task), task.outputs, **asdict(self), rngs=rngs)


class AutoencoderConfig(ModelConfig, frozen=True, tag="autoencoder"):
    """The options of :class:`models.Autoencoder`."""

    tasks: ClassVar[tuple[type[Task], ...]] = (Reconstruction,)

    hidden: _Widths = (256,)
    latent: Positive = 32

    def build(self, task: Reconstruction, rngs: nnx.Rngs) -> nnx.Module:
        return models.Autoencoder(task.input_shape, **asdict(self), rngs=rngs)


class VAEConfig(AutoencoderConfig, frozen=True, tag="vae"):
    """The options of :class:`models.VAE`."""

    latent: Positive = 20

    def build(self, task: Reconstruction, rngs: nnx.Rngs) -> nnx.Module:
        return models.VAE(task.input_shape, **asdict(self), rngs=rngs)


class ModuleConfig(ModelConfig, frozen=True, tag="module"):
    """The user's own Flax module, as ``package.module:Class``.

    Its constructor gets ``options``, and those of ``input_shape``, ``in_features``, ``outputs``,
    ``task`` and ``rngs`` that it names.
    """

    name: Annotated[str, msgspec.Meta(pattern=r"^\w+(\.\w+)*:\w+$")]
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    def build(self, task: Task, rngs: nnx.Rngs) -> nnx.Module:
        module, _, attribute = self.name.partition(":")
        try:
            kind = getattr(importlib.import_module(module), attribute, None)
        except ImportError as error:
            raise ValueError(f"model.name = {self.name!r} cannot be imported: {error}.") from error
        # Calling anything else would let a config run any function with arguments of its choice.
        if not (isinstance(kind, type) and issubclass(kind, nnx.Module)):
            raise ValueError(f"model.name = {self.name!r} is not a subclass of flax.nnx.Module.")
        offered: dict[str, Any] = {"task": task, "rngs": rngs}
        if shape := getattr(task, "input_shape", None):
            offered |= {"input_shape": shape, "in_features": shape[-1]}
        if outputs := getattr(task, "outputs", None):
            offered["outputs"] = outputs
        signature = inspect.signature(kind.__init__)
        arguments = {k: v for k, v in offered.items() if k in signature.parameters} | self.options
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            raise ValueError(
                f"Cannot build {self.name}: {error}. It can be given {', '.join(offered)} "
                "and the keys of [model.options]."
            ) from error
        return kind(**arguments)

    def stored(self, folder: Path) -> Self:
        # A run's folder may come from anybody, so no code in it is ever imported.
        parts, inside = self.name.partition(":")[0].split("."), folder.resolve()
        for root, depth in itertools.product(sys.path, range(1, len(parts) + 1)):
            path = Path(root, *parts[:depth]).resolve()
            if path.is_relative_to(inside) and (
                path.is_dir() or any(path.parent.glob(f"{path.name}.*"))
            ):
                raise ValueError(
                    f"{self.name} would be imported from inside the run's folder {folder}. "
                    "If you trust that code, move it out of the folder."
                )
        return self
