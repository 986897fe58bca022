"""Ready networks."""

from functional_nn.models._autoencoder import VAE, Autoencoder
from functional_nn.models._beam_search import Stationary, beam_search
from functional_nn.models._block import TransformerBlock
from functional_nn.models._character_rnn import CharacterRNN, sample_symbols
from functional_nn.models._cnn import CNN
from functional_nn.models._decoder import Decoder
from functional_nn.models._encoder import TextEncoder
from functional_nn.models._gru_translator import GRUTranslator
from functional_nn.models._mlp import MLP
from functional_nn.models._resnet import ResNet
from functional_nn.models._squeezenet import SqueezeNet
from functional_nn.models._table_ensemble import TableEnsemble
from functional_nn.models._transformer import Transformer
from functional_nn.models._tree_lstm import TreeLSTM
from functional_nn.models._vit import VisionTransformer
from functional_nn.models.pretrained._inputs import pretrained_tokenizer
from functional_nn.models.pretrained._load import (
    pretrained_encoder,
    pretrained_resnet,
    pretrained_vit,
)

__all__ = [
    "CNN",
    "MLP",
    "VAE",
    "Autoencoder",
    "CharacterRNN",
    "Decoder",
    "GRUTranslator",
    "ResNet",
    "SqueezeNet",
    "Stationary",
    "TableEnsemble",
    "TextEncoder",
    "Transformer",
    "TransformerBlock",
    "TreeLSTM",
    "VisionTransformer",
    "beam_search",
    "pretrained_encoder",
    "pretrained_resnet",
    "pretrained_tokenizer",
    "pretrained_vit",
    "sample_symbols",
]
