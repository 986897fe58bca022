from tests.training.conftest import quick_compiles  # noqa: F401
