"""ResNet weights in timm's format, against the same network in PyTorch."""

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import try_to_load_from_cache
from matplotlib import cbook
from PIL import Image, ImageOps

from functional_nn import models, training
from tests.ops.table import run_once
from tests.support.definitions import without_kernels  # noqa: F401


def small_tensors():
    """Two stages of one block each, with timm's names."""
    rng, tensors = np.random.default_rng(0), {}
    for conv, norm, shape in [
        ("conv1", "bn1", (4, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (4, 4, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (4, 4, 3, 3)),
        ("layer2.0.conv1", "layer2.0.bn1", (8, 4, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (8, 8, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (8, 4, 1, 1)),
    ]:
        tensors[f"{conv}.weight"] = rng.normal(0, 0.2, shape)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = rng.uniform(0.5, 1, shape[0])
    tensors |= {"fc.weight": rng.normal(size=(5, 8)), "fc.bias": rng.normal(size=5)}
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def saved(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


def assert_matches_pytorch(path, x, tolerance):
    torch = pytest.importorskip("torch")
    from benchmarks.models.resnet_inference import torch_resnet

    want = torch_resnet(path)(torch.tensor(x).permute(0, 3, 1, 2)).numpy()
    got = run_once(lambda model, x: model(x), models.pretrained_resnet(path), x)
    np.testing.assert_allclose(got, want, atol=tolerance, rtol=0)
    return got


@pytest.mark.usefixtures("without_kernels")
def test_a_local_file_matches_pytorch(tmp_path):
    x = np.random.default_rng(1).normal(size=(2, 20, 20, 3)).astype(np.float32)
    assert_matches_pytorch(saved(small_tensors(), tmp_path), x, 1e-4)


def test_resnet18_matches_pytorch_on_a_photograph():
    path = try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors")
    if not isinstance(path, str):
        pytest.skip("the weights have not been downloaded")
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = np.asarray(ImageOps.fit(image, (224, 224)))
    x = (pixels[None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = assert_matches_pytorch(path, x.astype(np.float32), 1e-3)
    assert 652 in np.argsort(logits[0])[-5:]  # ImageNet's "military uniform".


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer1.0.conv3.weight": np.ones(1)}, "extra tensor layer1.0.conv3.weight"),
        ({"bn1.bias": None}, "lacks the tensor bn1.bias"),
        ({"bn1.bias": np.ones(3)}, r"bn1.bias has shape \(3,\).*\(4,\)"),
        ({"fc.weight": None}, "does not hold a ResNet"),
    ],
)
def test_other_weights_are_refused(changes, message, tmp_path):
    tensors = {name: x for name, x in (small_tensors() | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        models.pretrained_resnet(saved(tensors, tmp_path))


def test_a_truncated_file_is_refused(tmp_path):
    path = saved(small_tensors(), tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        models.pretrained_resnet(tmp_path)


@pytest.mark.usefixtures("without_kernels")
def test_fine_tuning_starts_from_the_weights_and_no_longer_needs_their_file(tmp_path):
    tensors = small_tensors()
    for index in range(10):
        folder = tmp_path / "images" / ("dark", "light")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (200 * (index % 2) + index,) * 3).save(folder / f"{index}.png")
    settings = {"data.path": tmp_path / "images", "data.size": 16, "train.epochs": 1}
    settings |= {"model.source": str(saved(tensors, tmp_path)), "train.batch_size": 4}
    settings |= {"model.widths": [4, 8], "model.blocks": [1, 1]}
    training.train("resnet18_finetune", settings, out=tmp_path / "run", quiet=True)
    (tmp_path / "model.safetensors").unlink()
    model = training.load(tmp_path / "run").model
    assert model.fc.kernel.shape == (8, 2)
    assert (
        0
        < abs(model.conv1.kernel[...] - tensors["conv1.weight"].transpose(2, 3, 1, 0)).max()
        < 0.01
    )
