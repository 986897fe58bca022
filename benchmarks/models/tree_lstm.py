"""A Tree-LSTM epoch on the Sentiment Treebank, against node-by-node recursion in PyTorch.

    python -m benchmarks.models.tree_lstm

Ours is `fnn train` itself, and its epochs include the validation pass. PyTorch starts from the
weights that it leaves, and is timed on a random sample of the same batches, scaled by node count.
"""

import argparse
import json
import tempfile
import time

import numpy as np
import torch
from flax import nnx

from functional_nn import training
from functional_nn.data import plan_epoch

# The sizes and optimizer of Tai, Socher and Manning (2015).
LEARNING_RATE = 0.05
SETTINGS = {
    "data.min_count": 1,
    "model.embedding": 300,
    "model.hidden": 150,
    "model.dropout": 0.0,
    "train.epochs": 2,
    "train.average": 0.0,
    "optimizer.name": "adagrad",
    "optimizer.learning_rate": LEARNING_RATE,
    "optimizer.weight_decay": 0.0,
}


class RecursiveTreeLSTM(torch.nn.Module):
    """Only the cells run per node: the lookup and the classifier run once per tree."""

    def __init__(self, ours):
        super().__init__()
        table = torch.tensor(np.asarray(ours.embed.embedding[...]))
        self.embed = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
        self.leaf, self.branch, self.output = map(
            linear, (ours.leaf_gates, ours.branch_gates, ours.output)
        )

    def forward(self, words, labels, left, right):
        vectors, hidden = self.embed(words).unbind(), [None] * len(words)

        def visit(node):
            if left[node] < 0:
                i, o, u = self.leaf(vectors[node]).chunk(3)
                cell = i.sigmoid() * u.tanh()
            else:
                (h1, c1), (h2, c2) = visit(left[node]), visit(right[node])
                i, o, u, f1, f2 = self.branch(torch.cat([h1, h2])).chunk(5)
                cell = i.sigmoid() * u.tanh() + f1.sigmoid() * c1 + f2.sigmoid() * c2
            hidden[node] = o.sigmoid() * cell.tanh()
            return hidden[node], cell

        visit(len(words) - 1)
        return torch.nn.functional.cross_entropy(
            self.output(torch.stack(hidden)), labels, reduction="sum"
        )


def linear(dense):
    layer = torch.nn.Linear(*dense.kernel.shape)
    layer.weight.data = torch.tensor(np.asarray(dense.kernel[...])).T.contiguous()
    layer.bias.data = torch.tensor(np.asarray(dense.bias[...]))
    return layer


def unpadded(batch):
    """The arguments of the recursive model for each tree of a batch."""
    return [
        (
            *(torch.tensor(batch[name][row, : root + 1]).long() for name in ("words", "labels")),
            *(batch[name][row, : root + 1].tolist() for name in ("left", "right")),
        )
        for row, root in enumerate(batch["root"][batch["counts"]])
    ]


def count_nodes(trees):
    return sum(len(tree[0]) for tree in trees)


def seconds_per_node(model, batches, threads):
    torch.set_num_threads(threads)
    optimizer = torch.optim.Adagrad(model.parameters(), LEARNING_RATE)

    def step(trees):
        optimizer.zero_grad()
        (sum(model(*tree) for tree in trees) / count_nodes(trees)).backward()
        optimizer.step()

    step(batches[0])
    start = time.perf_counter()
    for trees in batches:
        step(trees)
    return (time.perf_counter() - start) / sum(map(count_nodes, batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=12, help="how many to time in PyTorch")
    count = parser.parse_args().batches
    torch.sparse.check_sparse_tensor_invariants.disable()
    with tempfile.TemporaryDirectory() as folder:
        run = training.train("sst_tree_lstm", SETTINGS, out=folder, quiet=True)
        lines = (run.folder / "metrics.jsonl").read_text().splitlines()
    first, second = np.diff([0, *(json.loads(line)["seconds"] for line in lines)])

    source = run.config.data.prepare(run.config.seed, run.task)[1].train
    slots = plan_epoch(source, run.config.train.batch_size, np.random.default_rng(0))
    padded = [slot.load(source) for slot in slots[:count]]
    batches, peer = [unpadded(batch) for batch in padded], RecursiveTreeLSTM(run.model)
    measure = nnx.jit(lambda model, batch: run.task.measure(model, batch, training=False))
    losses = np.asarray(measure(run.model, padded[0])["loss"][0])[padded[0]["counts"]]
    np.testing.assert_allclose(losses, [peer(*tree).item() for tree in batches[0]], rtol=1e-4)

    nodes = sum(len(tree.words) for tree in source.trees)
    rates = [seconds_per_node(peer, batches, each) for each in {torch.get_num_threads(), 1}]
    theirs = min(rates) * nodes
    print(f"PyTorch: {theirs:.1f} s, from {len(batches)} of {len(slots)} batches")
    print(f"Ours, second epoch: {second:.1f} s, {theirs / second:.1f}x")
    print(f"Ours, first epoch with compilation: {first:.1f} s, {theirs / first:.1f}x")


if __name__ == "__main__":
    main()
