"""Building the model that a run starts from."""

from flax import nnx

from functional_nn.training._task import ModelConfig, Task


def initial_model(section: ModelConfig, task: Task, seed: int, resumed: bool) -> nnx.Module:
    """A new model for ``task``. A ``resumed`` one is about to be overwritten by a checkpoint."""
    if not isinstance(task, section.tasks):
        able = " or ".join(str(kind.__struct_config__.tag) for kind in section.tasks)
        raise ValueError(
            f"model.kind = {section.__struct_config__.tag!r} does {able}, but the data section "
            f"asks for {task.__struct_config__.tag}."
        )
    model = section.build(task, nnx.Rngs(seed))
    if not resumed:
        section.start(model)
    return model
