import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These programs are tiny and run briefly, so optimising them costs more than it saves."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)
