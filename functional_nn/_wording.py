"""An error's advice names the flags of a command, or else the arguments of a function."""

from contextvars import ContextVar

in_command: ContextVar[bool] = ContextVar("in_command", default=False)


def advise(*, python: str, command: str) -> str:
    """The one that fits how the library was called."""
    return command if in_command.get() else python


def exists(file: object) -> FileExistsError:
    """The error for an output file that is there already."""
    overwrite = advise(python="overwrite=True", command="--overwrite")
    return FileExistsError(f"{file} exists. Choose another name, or pass {overwrite}.")
