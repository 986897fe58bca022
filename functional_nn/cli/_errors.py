"""The errors that a user can cause, which get one line and no traceback."""

EXPECTED_ERRORS = (
    ValueError,
    OSError,
    ImportError,
    FloatingPointError,
    MemoryError,
    KeyboardInterrupt,
)


def describe_error(error: BaseException) -> str:
    """The cause, in a line."""
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {error}".strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or type(error).__name__
