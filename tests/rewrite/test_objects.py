"""`accelerate` treats Python objects as the function does without it."""

import collections
import dataclasses
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.errors import TraceContextError

from functional_nn import accelerate

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.heads = nnx.Dict(z=nnx.Linear(3, 3, rngs=rngs), a=nnx.Linear(3, 3, rngs=rngs))
        self.tied = self.heads["z"]
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        self.seen = nnx.Intermediate(jnp.sin(x))
        return jnp.concatenate([head(self.drop(self.norm(x))) for head in self.heads.values()], 1)


def assert_alike(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_dicts_keep_their_order_and_python_values_pass_through():
    def fn(block, inputs, *, name):
        joined = jnp.concatenate(list(inputs.values()))
        return {"y": joined, "name": name, "all": {2: jnp.sin(joined), "one": block}}

    block, inputs = Block(), {"rgb": X, "depth": -X}
    got = accelerate(fn)(block, inputs, name="a")
    assert list(got) == ["y", "name", "all"]
    assert (got["name"], got["all"]["one"]) == ("a", block)
    assert_alike(got["all"][2], jnp.sin(np.concatenate([X, -X])))


@dataclasses.dataclass
class Trainer:
    block: Block

    def step(self, x):
        return self.block(x)


CALLS = {
    "argument": lambda block, wrap: wrap(lambda block, x: block(x))(block, X),
    "function": lambda block, wrap: wrap(block)(X),
    "method": lambda block, wrap: wrap(block.__call__)(X),
    "closure": lambda block, wrap: wrap(lambda x: block(x))(X),
    "attribute": lambda block, wrap: wrap(Trainer(block).step)(X),
    "under jit": lambda block, wrap: nnx.jit(wrap(lambda block, x: block(x)))(block, X),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_module_changes_as_it_does_without(name):
    fast, plain = Block(), Block()
    for _ in range(2):
        assert_alike(CALLS[name](fast, accelerate), CALLS[name](plain, lambda fn: fn))
        assert_alike(nnx.state(fast), nnx.state(plain))
    assert fast.calls == 2
    assert fast.tied is fast.heads["z"]
    fast.norm.mean[...] = jnp.zeros(3)  # It belongs to the outer trace again.


def test_modes_and_new_and_deleted_members_are_kept():
    def edit(block, log):
        block.eval()
        del block.tied
        block.extra = nnx.Linear(3, 1, rngs=nnx.Rngs(1))
        log.append(collections.namedtuple("Entry", "total")(jnp.sum(X)))
        return block.extra

    block, log = Block(), []
    assert accelerate(edit)(block, log) is block.extra
    assert block.drop.deterministic
    assert not hasattr(block, "tied")
    assert log[0].total == 15
    block.extra.bias[...] += 1
    assert_alike(block.extra(X), nnx.Linear(3, 1, rngs=nnx.Rngs(1))(X) + 1)


def test_a_failed_call_leaves_no_tracer_and_an_outer_module_stays_protected():
    def fail(block):
        block.norm(jnp.asarray(X))
        raise KeyError

    block = Block()
    with pytest.raises(KeyError):
        accelerate(fail)(block)
    assert_alike(nnx.state(block), nnx.state(Block()))
    with pytest.raises(TraceContextError):
        jax.jit(lambda x: accelerate(block.norm)(x))(X)


def test_the_signature_is_kept():
    def fn(x, *, size): ...

    assert inspect.signature(accelerate(fn)) == inspect.signature(fn)
    with pytest.raises(TypeError, match="of type int"):
        accelerate(3)


@pytest.mark.peers
def test_equinox_has_nothing_to_warn_of():
    import equinox as eqx

    model = eqx.nn.Linear(3, 1, key=jax.random.key(0))
    gradient = eqx.filter_value_and_grad(lambda model, x: jax.vmap(model)(x).sum())
    with warnings.catch_warnings(action="error"):
        assert_alike(eqx.filter_jit(accelerate(gradient))(model, X), gradient(model, X))
