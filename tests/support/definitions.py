"""A fixture for tests of the code around the kernels, where compiling them is most of the time."""

import pytest
from fnn_kernels.dispatch.operation import Call


@pytest.fixture
def without_kernels(monkeypatch):
    """Runs each operation's XLA definition in place of its kernel."""
    monkeypatch.setattr(Call, "kernel", Call.definition)
