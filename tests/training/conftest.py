import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These runs are a few tiny steps, so optimising their programs is nearly all of the time."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)
