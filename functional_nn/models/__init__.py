"""Ready networks."""

from functional_nn.models._beam_search import beam_search
from functional_nn.models._character_rnn import CharacterRNN, sample_symbols
from functional_nn.models._gru_translator import GRUTranslator
from functional_nn.models._transformer import Transformer
from functional_nn.models._tree_lstm import TreeLSTM

__all__ = [
    "CharacterRNN",
    "GRUTranslator",
    "Transformer",
    "TreeLSTM",
    "beam_search",
    "sample_symbols",
]
