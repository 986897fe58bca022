"""The networks and values that the real KANN produced."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "reference"
MODELS = {
    model["name"]: model for model in json.loads((FOLDER / "models.json").read_text())["models"]
}


def model_path(name):
    return FOLDER / f"{name}.kan"


def model_arrays(name):
    return dict(np.load(FOLDER / f"{name}.npz"))


def assert_close(got, want, name=""):
    assert np.shape(got) == np.shape(want), name
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=name)
