"""Trains a model from a config. The same as `fnn train`.

python train.py                                   # a CNN on the 8x8 digits, in seconds
python train.py mnist_cnn train.epochs=1 --out runs/quick
python train.py table_mlp data.path=my.csv data.target=price
python train.py runs/quick --resume
"""

import sys

from functional_nn.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
