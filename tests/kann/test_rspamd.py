"""The real rspamd, through `rspamadm lua` and its `rspamd_kann` module. No daemon is involved."""

import json
import shutil
import subprocess

import numpy as np
import optax
import pytest
from flax import nnx

from functional_nn import kann, layers
from tests.kann.own_models import FEEDFORWARD, own_model
from tests.kann.reference_data import assert_close

pytestmark = pytest.mark.skipif(not shutil.which("rspamadm"), reason="rspamd is not installed")

PRELUDE = """
local kann, tensor, util = require "rspamd_kann", require "rspamd_tensor", require "rspamd_util"
local function read(name) return assert(io.open(name, "rb")):read("*a") end
local function write(name, data)
  local file = assert(io.open(name, "wb")); file:write(tostring(data)); file:close()
end
local function score(network, rows)
  local lines = {}
  for i, row in ipairs(rows) do lines[i] = table.concat(network:apply1(row), " ") end
  write("scores.txt", table.concat(lines, "\\n"))
end
"""
SCORE_SAVED = """
local _, data = util.zstd_decompress(read("net.kan.zst"))
score(kann.load(data), x)
"""


def scores_from_rspamd(folder, script, **arrays):
    """Runs Lua in ``folder``, with each array as a table of flat rows."""
    tables = "".join(
        f"local {name} = {json.dumps(array.reshape(len(array), -1).tolist())}\n"
        for name, array in arrays.items()
    ).translate(str.maketrans("[]", "{}"))
    (folder / "run.lua").write_text(PRELUDE + tables + script + "os.exit(0)")
    command = ["rspamadm", "lua", "run.lua"]
    subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=60)
    return np.loadtxt(folder / "scores.txt", ndmin=2)


def messages():
    x = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
    return x, np.sign(x[:, :1] + x[:, 1:2])


def test_rspamd_scores_a_network_that_we_trained(tmp_path):
    x, y = messages()
    rngs = nnx.Rngs(0)
    hidden, output = layers.Dense(6, 8, activation="relu", rngs=rngs), layers.Dense(8, 1, rngs=rngs)
    model = nnx.Sequential(hidden, output)
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: ((nnx.tanh(m(x)) - y) ** 2).mean())(model))

    for _ in range(40):
        step(model, optimizer)
    kann.save(model, tmp_path / "net.kan.zst", cost="ce_bin_neg")
    scores = scores_from_rspamd(tmp_path, SCORE_SAVED, x=x)
    assert_close(scores, np.tanh(model(x)))
    assert (np.sign(scores) == y).mean() > 0.9


@pytest.mark.parametrize("name", FEEDFORWARD)
def test_rspamd_runs_our_other_layers(name, tmp_path):
    model, x, want = own_model(name)
    kann.save(model, tmp_path / "net.kan.zst", input_shape=FEEDFORWARD[name][1])
    assert_close(scores_from_rspamd(tmp_path, SCORE_SAVED, x=x), want)


def test_we_score_a_network_that_rspamd_trained_with_pca(tmp_path):
    x, y = messages()
    script = """
    local pca = tensor.fromtable(components)
    write("pca", util.zstd_compress(pca:save()))
    local projected = {}
    for i, row in ipairs(x) do
      local product = tensor.fromtable({row, row}):mul(pca, false, true)[1]
      projected[i] = {product[1], product[2], product[3]}
    end
    local layer = kann.layer.dense(kann.transform.relu(kann.layer.input(3)), 5)
    local network = kann.new.kann(kann.layer.cost(layer, 1, kann.cost.ceb_neg))
    network:train1(projected, y, {lr = 0.01, max_epoch = 10})
    write("ann", util.zstd_compress(network:save()))
    score(network, projected)
    """
    components = np.random.default_rng(1).normal(size=(3, 6))
    scores = scores_from_rspamd(tmp_path, script, x=x, y=y, components=components)
    assert scores.std() > 0.01
    assert_close(kann.load(tmp_path / "ann", pca=tmp_path / "pca")(x), scores)
