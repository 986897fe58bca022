"""KANN's `.kan` model files, also as rspamd wraps them."""

from functional_nn.kann._files import load, save
from functional_nn.kann._graph import FormatError
from functional_nn.kann._network import Network

__all__ = ["FormatError", "Network", "load", "save"]
