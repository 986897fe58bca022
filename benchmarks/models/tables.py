"""The test error of `table_mlp` beside gradient boosting's, each with no settings.

    python -m benchmarks.models.tables FOLDER [NAME ...] [--validation] [--seed N]

The error is the log loss or the RMSE. All get the same rows, with copies of a row kept on one side
of the split. With --validation a fifth of those rows is scored instead, and the test rows are not
touched: choose defaults that way. FOLDER holds the files that TABLES names.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.timing import geometric_mean
from functional_nn import data, training

# Each table's file, its target, and whether that is a quantity.
TABLES = {
    "adult": ("tables/adult.data.gz", "ltgt50k", False),
    "diamonds": ("tables/diamonds.csv.gz", "price", True),
    "cells": ("tables/cells.csv.gz", "class", False),
    "lending_club": ("tables/lending_club.csv.gz", "Class", False),
    "spambase": ("spambase/spambase.data", "58", False),
    "wine": ("wine-quality/winequality-white.csv", "quality", True),
}
OWN_TESTS = {"adult": "tables/adult.test.gz"}


def read(path, target, is_quantity):
    table = data.read_table(path)
    names = [name for name in table.names if name != "case"]  # It names the split of `cells`.
    frame = pd.DataFrame(
        {
            name: table.numbers(name) if table.holds_numbers(name) else table.texts(name)
            for name in names
        }
    )
    if not is_quantity:
        frame[target] = [f"class {label.removesuffix('.')}" for label in table.texts(target)]
    return frame


def hold_out(frame, target, is_quantity, seed):
    classes = None if is_quantity else pd.factorize(frame[target])[0]
    copies = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    kept, _, held = data.split_rows(len(frame), 0, 0.2, seed, classes, copies)
    return frame.iloc[kept], frame.iloc[held]


def ours(train, test, target, is_quantity, seed, overrides):
    settings = [f"data.target={target!r}", f"seed={seed}", "data.test=0", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        run = training.train("table_mlp", settings, data=train, out=folder, quiet=True)
    predicted = run.predict(test)
    return predicted.values if is_quantity else predicted.probabilities


def boosted(model, train, test, target, is_quantity):
    x = pd.concat([train, test]).drop(columns=target)
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    model.fit(x[: len(train)], train[target])
    return (model.predict if is_quantity else model.predict_proba)(x[len(train) :])


def histogram(train, test, target, is_quantity, seed, _):
    kind = HistGradientBoostingRegressor if is_quantity else HistGradientBoostingClassifier
    return boosted(kind(random_state=seed), train, test, target, is_quantity)


def catboost(train, test, target, is_quantity, seed, _):
    kind = CatBoostRegressor if is_quantity else CatBoostClassifier
    categories = list(train.drop(columns=target).select_dtypes(exclude="number"))
    model = kind(random_seed=seed, cat_features=categories, verbose=0, allow_writing_files=False)
    return boosted(model, train, test, target, is_quantity)


CONTESTANTS = {"histogram": histogram, "catboost": catboost, "ours": ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TABLES))
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=["catboost", "ours"], choices=CONTESTANTS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    ratios = {name: [] for name in ["histogram", *options.only]}
    print("Each error, its ratio to HistGradientBoosting's, and the CPU seconds that it took.")
    for name in options.names:
        file, *problem = TABLES[name]
        train = read(options.folder / file, *problem)
        if name in OWN_TESTS:
            test = read(options.folder / OWN_TESTS[name], *problem)
        else:
            train, test = hold_out(train, *problem, seed=0)
        if options.validation:
            train, test = hold_out(train, *problem, options.seed)
        measure, errors = root_mean_squared_error if problem[1] else log_loss, {}
        for contestant, own in ratios.items():
            started = time.process_time()
            said = CONTESTANTS[contestant](train, test, *problem, options.seed, options.set)
            error = errors[contestant] = measure(np.asarray(test[problem[0]]), said)
            own.append(error / errors["histogram"])
            seconds = time.process_time() - started
            print(f"{name:14}{contestant:11}{error:9.4f}{own[-1]:7.3f}{seconds:6.0f}", flush=True)
    for contestant in options.only:
        own = ratios[contestant]
        print(f"{contestant}: geometric mean {geometric_mean(own):.3f}, worst {max(own):.3f}")


if __name__ == "__main__":
    main()
