"""Chooses for every operation, whatever its size. The choice is made when a program is compiled."""

from unittest import mock

import pytest
from fnn_kernels.dispatch.operation import Call


@pytest.fixture
def without_kernels(monkeypatch):
    """Runs each operation's XLA definition in place of its kernel."""
    monkeypatch.setattr(Call, "kernel", Call.definition)


def forced_kernels():
    """A context in which every operation that can run its kernel does."""

    def kernel(call, *arrays, **options):
        return call.operation.kernel(*arrays, **options)

    return mock.patch.object(Call, "_kernel_if_worthwhile", kernel)
