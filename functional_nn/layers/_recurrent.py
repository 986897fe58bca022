"""Recurrent layers."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from functional_nn import ops
from functional_nn.layers._arguments import check_dtypes, check_rngs, read
from functional_nn.ops.core._checks import as_operands
from functional_nn.ops.core._precision import PrecisionLike

State = Any
"""``[batch, hidden]``, or for an LSTM a pair ``(hidden, cell)`` of that shape."""

_LECUN_NORMAL = nnx.initializers.lecun_normal()
_ORTHOGONAL = nnx.initializers.orthogonal()


class _Recurrent(nnx.Module):
    """What the three layers share: ``RNN`` documents it."""

    gates: ClassVar[int]
    operator: ClassVar[Callable[..., tuple[Array, State]]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        reverse: bool = False,
        layer_norm: bool = False,
        learn_initial_state: bool = False,
        kernel_init: Initializer = _LECUN_NORMAL,
        hidden_kernel_init: Initializer = _ORTHOGONAL,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(self, rngs)
        check_dtypes(self, dtype, param_dtype)
        self.in_features, self.hidden_features, self.reverse = in_features, hidden_features, reverse
        self.dtype, self.precision = dtype, precision

        def kernel(init: Initializer, rows: int) -> nnx.Param:
            # Gate by gate, so that each is orthogonal. In float32, as QR has no half precision.
            shape = rows, hidden_features
            blocks = [init(rngs.params(), shape, jnp.float32) for _ in range(self.gates)]
            return nnx.Param(jnp.concatenate(blocks, -1).astype(param_dtype))

        def optional(wanted: bool, initial: Array) -> nnx.Param | None:
            return nnx.Param(initial) if wanted else nnx.data(None)

        width = self.gates * hidden_features
        self.input_kernel = kernel(kernel_init, in_features)
        self.hidden_kernel = kernel(hidden_kernel_init, hidden_features)
        self.bias = nnx.Param(jnp.zeros(width, param_dtype))
        self.input_scale = optional(layer_norm, jnp.ones(width, param_dtype))
        self.hidden_scale = optional(layer_norm, jnp.ones(width, param_dtype))
        parts = 2 if isinstance(self, LSTM) else 1
        self.start = optional(learn_initial_state, jnp.zeros((parts, hidden_features), param_dtype))

    def __call__(
        self, x: Array, state: State | None = None, *, lengths: ArrayLike | None = None
    ) -> tuple[Array, State]:
        """Every step's output and the final state, for ``x`` as ``[batch, time, features]``."""
        scales = self.input_scale, self.hidden_scale
        arrays = {
            "x": x,
            "input_kernel": read(self.input_kernel),
            "hidden_kernel": read(self.hidden_kernel),
            "bias": read(self.bias),
            "state": self._start() if state is None and self.start is not None else state,
            "norm_scales": tuple(read(scale) for scale in scales if scale is not None) or None,
            **self._own_arguments(),
        }
        options = {"lengths": lengths, "reverse": self.reverse, "precision": self.precision}
        return type(self).operator(**self._in_dtype(arrays), **options)

    def step(self, x: Array, state: State) -> tuple[Array, State]:
        """The output and new state of one step, for ``x`` of shape ``[batch, features]``."""
        outputs, state = self(x[:, None], state)
        return outputs[:, 0], state

    def initial_state(self, batch: int) -> State:
        """The state before the first step: zeros, unless it is learnt."""
        shape = batch, self.hidden_features
        return jax.tree.map(
            lambda part: jnp.broadcast_to(part, shape), self._in_dtype(self._start())
        )

    def _in_dtype(self, tree: Any) -> Any:
        if self.dtype is None:
            return tree
        arrays = as_operands(type(self).__name__, tree, "an input")
        return jax.tree.map(lambda array: array.astype(self.dtype), arrays)

    def _start(self) -> State:
        zeros = jnp.zeros((2, self.hidden_features), self.bias.dtype)
        parts = zeros if self.start is None else read(self.start)
        return (parts[0], parts[1]) if isinstance(self, LSTM) else parts[0]

    def _own_arguments(self) -> dict[str, Any]:
        return {}


class RNN(_Recurrent):
    """``ops.rnn`` with its weights.

    Args:
        in_features: The size of the input's last axis.
        hidden_features: The size of the state and of each output.
        reverse: Whether to run from each sequence's last step to its first.
        layer_norm: Whether to normalise the input's and the state's projections.
        learn_initial_state: Whether the state before the first step is a parameter.
        kernel_init: Initialises each gate's block of the input kernel.
        hidden_kernel_init: Initialises each gate's block of the hidden kernel.
        dtype: The dtype to compute in; by default that of the input and parameters together.
        param_dtype: The dtype of the parameters.
        precision: ``"bfloat16"`` allows 16-bit products, as in the operator.
        rngs: The source of the initial weights.

    Example:
        >>> outputs, state = RNN(3, 4, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3)))
        >>> outputs.shape, state.shape
        ((2, 5, 4), (2, 4))
    """

    gates = 1
    operator = ops.rnn


class GRU(_Recurrent):
    """``ops.gru`` with its weights. It takes the arguments of ``RNN``.

    With ``use_hidden_bias``, the default, it is the GRU of PyTorch and Flax.
    """

    gates = 3
    operator = ops.gru

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        use_hidden_bias: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(in_features, hidden_features, **options)
        zeros = jnp.zeros(hidden_features, self.bias.dtype)
        self.hidden_bias = nnx.Param(zeros) if use_hidden_bias else nnx.data(None)

    def _own_arguments(self) -> dict[str, Any]:
        return {} if self.hidden_bias is None else {"hidden_bias": read(self.hidden_bias)}


class LSTM(_Recurrent):
    """``ops.lstm`` with its weights. It takes the arguments of ``RNN``.

    Its state is a pair ``(hidden, cell)``. The forget gate's bias starts at ``forget_bias``.
    """

    gates = 4
    operator = ops.lstm

    def __init__(
        self, in_features: int, hidden_features: int, *, forget_bias: float = 0.0, **options: Any
    ) -> None:
        super().__init__(in_features, hidden_features, **options)
        self.bias[...] = self.bias[...].at[:hidden_features].set(forget_bias)


class Bidirectional(nnx.Module):
    """Two recurrent layers that read each sequence from opposite ends.

    Args:
        kind: ``RNN``, ``GRU`` or ``LSTM``.
        in_features: The size of the input's last axis.
        hidden_features: The size of each direction's state, so half that of each output.
        **options: The other arguments of ``kind``, such as ``rngs``.

    Example:
        >>> layer = Bidirectional(GRU, 3, 4, rngs=nnx.Rngs(0))
        >>> outputs, (forward, backward) = layer(jnp.ones((2, 5, 3)), lengths=[5, 2])
        >>> outputs.shape, backward.shape
        ((2, 5, 8), (2, 4))
    """

    def __init__(
        self, kind: type[_Recurrent], in_features: int, hidden_features: int, **options: Any
    ) -> None:
        if not (isinstance(kind, type) and issubclass(kind, _Recurrent)):
            raise TypeError(
                f"Bidirectional: kind has type {type(kind).__name__}, but needs to be one of the "
                "classes RNN, GRU and LSTM, as in Bidirectional(LSTM, 32, 64, rngs=rngs)."
            )
        self.forward = kind(in_features, hidden_features, reverse=False, **options)
        self.backward = kind(in_features, hidden_features, reverse=True, **options)

    def __call__(
        self,
        x: Array,
        states: tuple[State, State] | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> tuple[Array, tuple[State, State]]:
        """Both directions' outputs side by side, the forward one's first, and their final states.

        With ``lengths``, the backward direction starts at each sequence's own last step.
        """
        first, second = (None, None) if states is None else states
        onward, first = self.forward(x, first, lengths=lengths)
        back, second = self.backward(x, second, lengths=lengths)
        return jnp.concatenate([onward, back], -1), (first, second)
