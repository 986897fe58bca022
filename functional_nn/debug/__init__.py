"""Tools for looking inside any JAX function: its graph, its gradients and its first NaN."""

from functional_nn.debug._gradients import check_gradients
from functional_nn.debug._graph import format_graph, print_graph
from functional_nn.debug._nans import NanSource, find_first_nan

__all__ = ["NanSource", "check_gradients", "find_first_nan", "format_graph", "print_graph"]
