"""Tiny checkpoints in the published formats, and their networks in float64 NumPy."""

import json

import numpy as np
import safetensors.numpy
import scipy.special

WIDTH, HEADS, INNER, DEPTH = 8, 2, 16, 2
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "bad", "film", "plot", "a", "the", "very"]
_BERT = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm2": "output.LayerNorm",
}
_VIT = {role: name.replace("self", "attention") for role, name in _BERT.items()}
_DISTILBERT = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
_DISTILBERT += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
BLOCKS = {
    "bert": _BERT,
    "roberta": _BERT,
    "distilbert": dict(zip(_BERT, _DISTILBERT, strict=True)),
    "vit": _VIT | {"norm1": "layernorm_before", "norm2": "layernorm_after"},
    "dinov2": _VIT | {"norm1": "norm1", "norm2": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"},
}


def save(folder, tensors, **settings):
    """Writes ``model.safetensors``, and a JSON file for each keyword."""
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _random(shapes):
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and not name.endswith("bias")
        tensors[name] = np.float32(
            rng.uniform(0.5, 1, shape) if is_scale else rng.normal(0, 0.3, shape)
        )
    return tensors


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _block_names(family, index):
    stack = "transformer" if family == "distilbert" else "encoder"
    return {role: f"{stack}.layer.{index}.{name}" for role, name in BLOCKS[family].items()}


def _block_shapes(family):
    shapes = {}
    sizes = {"norm1": [WIDTH], "norm2": [WIDTH], "up": [INNER, WIDTH], "down": [WIDTH, INNER]}
    for index in range(DEPTH):
        for role, name in _block_names(family, index).items():
            shapes |= _layer(name, *sizes.get(role, [WIDTH, WIDTH]))
        for n in (1, 2) if family == "dinov2" else ():
            shapes[f"encoder.layer.{index}.layer_scale{n}.lambda1"] = (WIDTH,)
    return shapes


def _config(family):
    keys = ["hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers"]
    keys = ["dim", "n_heads", "hidden_dim", "n_layers"] if family == "distilbert" else keys
    return {"model_type": family} | dict(zip(keys, (WIDTH, HEADS, INNER, DEPTH), strict=True))


def encoder(family="bert"):
    """The tensors and config of a text encoder."""
    shapes = _block_shapes(family) | _layer("embeddings.LayerNorm", WIDTH)
    shapes["embeddings.word_embeddings.weight"] = len(WORDS), WIDTH
    shapes["embeddings.position_embeddings.weight"] = 12, WIDTH
    config = _config(family) | {"vocab_size": len(WORDS), "max_position_embeddings": 12}
    if family != "distilbert":
        config["type_vocab_size"] = 2 if family == "bert" else 1
        shapes["embeddings.token_type_embeddings.weight"] = config["type_vocab_size"], WIDTH
    return _random(shapes), config | {"pad_token_id": 1, "hidden_dropout_prob": 0.1}


def sentence_encoder(folder):
    """A whole sentence-transformers model, with mean pooling and a ``vocab.txt``."""
    tensors, config = encoder()
    save(folder, tensors, config=config, modules=[{"type": "sentence_transformers.Normalize"}])
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def vit(family="vit"):
    """The tensors and config of a network for 8 x 8 images, with no head."""
    shapes = _block_shapes(family) | _layer("layernorm", WIDTH)
    shapes |= _layer("embeddings.patch_embeddings.projection", WIDTH, 3, 4, 4)
    shapes["embeddings.cls_token"] = 1, 1, WIDTH
    shapes["embeddings.position_embeddings"] = 1, 5, WIDTH
    return _random(shapes), _config(family) | {"image_size": 8, "patch_size": 4, "mlp_ratio": 2}


def resnet(*, bottleneck=False):
    """Two stages of one block each, with timm's names."""
    convolutions = {"conv1": (4, 3, 7, 7), "layer2.0.downsample.0": (8, 4, 1, 1)}
    for block, width in (("layer1.0", 4), ("layer2.0", 8)):
        shapes = [(width, 4, 3, 3), (width, width, 3, 3)]
        shapes = [(2, 4, 1, 1), (2, 2, 3, 3), (width, 2, 1, 1)] if bottleneck else shapes
        convolutions |= {f"{block}.conv{n}": shape for n, shape in enumerate(shapes, 1)}
    shapes = _layer("fc", 5, 8)
    for name, shape in convolutions.items():
        shapes[f"{name}.weight"] = shape
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{part}"] = shape[:1]
    return _random(shapes)


def _linear(tensors, name, x):
    return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]


def _normalized(tensors, name, x):
    x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]


def _blocks(tensors, family, x, mask):
    def attention(x, names):
        q, k, v = (
            _linear(tensors, names[role], x).reshape(*x.shape[:2], HEADS, -1)
            for role in ("query", "key", "value")
        )
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = scipy.special.softmax(np.where(mask[:, None, None], scores, -np.inf), -1)
        y = np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        return _linear(tensors, names["out"], y)

    def feed_forward(x, names):
        hidden = _linear(tensors, names["up"], x)
        return _linear(tensors, names["down"], hidden * scipy.special.ndtr(hidden))

    for index in range(DEPTH):
        names = _block_names(family, index)
        for n, branch in ((1, attention), (2, feed_forward)):
            if "bert" in family:
                x = _normalized(tensors, names[f"norm{n}"], x + branch(x, names))
            else:
                scale = tensors.get(f"encoder.layer.{index}.layer_scale{n}.lambda1", 1)
                x = x + scale * branch(_normalized(tensors, names[f"norm{n}"], x), names)
    return x


def encode(tensors, family, ids, mask, types):
    """Each token's vector, for texts that are padded at their ends."""
    positions = np.arange(ids.shape[1]) + (2 if family == "roberta" else 0)
    x = np.float64(tensors["embeddings.word_embeddings.weight"][ids])
    x += tensors["embeddings.position_embeddings.weight"][positions]
    if family != "distilbert":
        x += tensors["embeddings.token_type_embeddings.weight"][types * (family == "bert")]
    return _blocks(tensors, family, _normalized(tensors, "embeddings.LayerNorm", x), mask)


def see(tensors, family, images):
    """The vectors of the class token and of the four patches."""
    name = "embeddings.patch_embeddings.projection"
    patches = np.float64(images).reshape(-1, 2, 4, 2, 4, 3)
    x = np.einsum("brhcwi,oihw->brco", patches, tensors[f"{name}.weight"]) + tensors[f"{name}.bias"]
    first = tensors["embeddings.cls_token"].repeat(len(x), 0)
    x = np.concatenate([first, x.reshape(len(x), 4, -1)], 1)
    x += tensors["embeddings.position_embeddings"]
    return _normalized(
        tensors, "layernorm", _blocks(tensors, family, x, np.ones(x.shape[:2], bool))
    )
