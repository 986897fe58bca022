"""A table's encoding as ONNX nodes, with an input for each raw column."""

import itertools
from typing import Any

import numpy as np

from functional_nn.data import Columns
from functional_nn.data.tables._cells import MISSING, code_key
from functional_nn.data.tables._features import (
    CYCLE_DAYS,
    DateColumn,
    NumberColumn,
    TextColumn,
    WordsColumn,
)
from functional_nn.onnx._arrays import cut, pad
from functional_nn.onnx._elementwise import apply
from functional_nn.onnx._graph import Graph, Tensor

# A column this many deviations from zero would lose its detail in float32.
_FARTHEST_IN_FLOAT32 = 2000
_LONGEST_CODE = 2  # Categories up to this long keep their case.
_WORD = r"\p{Han}|(?:[^\PL\p{Han}]|\pM|[^\PN\p{Han}])+"


def encode_columns(graph: Graph, columns: Columns) -> Tensor:
    """Declares the inputs, and gives the model's ``[batch, features]``."""
    cells = {
        column.name: graph.input(column.name, [graph.batch], input_dtype(column))
        for column in columns.features
    }
    blocks, places = _numbers(graph, columns.numbers, cells) if columns.numbers else ([], {})
    texts: list[Any] = [*columns.categories, *columns.texts]
    for column in texts:
        encode = _words if isinstance(column, WordsColumn) else _category
        block = encode(graph, column, cells[column.name])
        if not columns.indexed:
            block = apply("Equal", graph, block, np.arange(len(column.categories)), dtype=bool)
        start = sum(each.shape[1] for each in blocks)
        places[column.name] = range(start, start + block.shape[1])
        blocks.append(block)
    ordered = [*columns.numbers, *texts] if columns.indexed else columns.features
    order = [place for column in ordered for place in places[column.name]]
    x = _side_by_side(graph, blocks, np.float32)
    if order == list(range(x.shape[1])):
        return x
    return graph.node("Gather", x, np.array(order), shape=(graph.batch, len(order)), axis=1)


def input_dtype(column: Any) -> Any:
    if not isinstance(column, NumberColumn):
        return object
    is_far = (
        isinstance(column, DateColumn) or abs(column.mean) > _FARTHEST_IN_FLOAT32 * column.scale
    )
    return np.float64 if is_far else np.float32


def example_cells(columns: Columns, count: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Rows with missing cells and unseen values: as ONNX takes them, and as a run does."""
    rng, for_onnx, for_run = np.random.default_rng(count), {}, dict[str, Any]()
    for column in columns.features:
        if isinstance(column, NumberColumn):
            values = rng.normal(column.mean, column.scale, count)
            values[rng.random(count) < 0.2] = np.nan
            values = values.astype(input_dtype(column))
            for_run[column.name] = values.astype(np.float64)
            if isinstance(column, DateColumn):
                values = (values * 4).round() / 4
                for_run[column.name] = (values * 86400).astype("datetime64[s]")
        else:
            known = column.vocabulary if isinstance(column, WordsColumn) else column.categories
            length = column.length + 1 if isinstance(column, WordsColumn) else 1
            choices = np.array([*known, *["", "never seen"] * (len(known) // 8 + 1)], object)
            for_run[column.name] = list(map(" ".join, rng.choice(choices, (count, length))))
            values = np.array(for_run[column.name], object)
        for_onnx[column.name] = values
    return for_onnx, for_run


def _numbers(
    graph: Graph, columns: list[NumberColumn], cells: dict[str, Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Blocks of features, and where in them each column's are. Scaling is in double precision."""
    raw = _side_by_side(graph, [cells[column.name] for column in columns], np.float64)
    mean, scale = np.array([(column.mean, column.scale) for column in columns]).T
    features = [apply("Div", graph, apply("Sub", graph, raw, mean), scale)]
    places, count = {}, len(columns)
    for index, column in enumerate(columns):
        places[column.name] = [index, count + index][: 1 + column.flags_missing]
        for cycle in column.cycles if isinstance(column, DateColumn) else ():
            turns = apply("Div", graph, cells[column.name], CYCLE_DAYS[cycle])
            turns = apply("Sub", graph, turns, apply("Floor", graph, turns))
            angles = graph.cast(apply("Mul", graph, turns, 2 * np.pi), np.float32)
            for wave in ("Sin", "Cos"):
                places[column.name].append(2 * count + len(features) - 1)
                features.append(apply(wave, graph, angles))
    blocks: list[Any] = []
    for block in (graph.cast(each, np.float32) for each in features):
        block = graph.reshape(block, (graph.batch, (*block.shape, 1)[1]))
        is_missing = apply("IsNaN", graph, block, dtype=bool)
        blocks += [apply("Where", graph, is_missing, 0, block)] + [is_missing] * (not blocks)
    needs_flags = any(len(own) > 1 for own in places.values())
    return blocks if needs_flags else blocks[:1], places


def _category(graph: Graph, column: TextColumn, cells: Tensor) -> Any:
    """``[batch, 1]`` positions. ONNX cannot tidy a string, so the tables list the spellings."""
    exact, folded = dict[str, int](), dict[str, int]()
    for key in {*column.categories, *MISSING}:
        code = code_key(key)
        forms = {key, f"{key}.", code, *[f"{code}.0"] * code.isdigit()}
        for form in set().union(*map(_capitalisations, forms)):
            for cell in (form, f" {form}", f"{form} "):
                if len(form) > _LONGEST_CODE:
                    folded[_ascii_lower(cell)] = column.position(cell)
                else:
                    cases = itertools.product(*({c, c.lower(), c.upper()} for c in cell))
                    exact |= {each: column.position(each) for each in map("".join, cases)}
    found = _look_up(graph, cells, exact)
    if any(position >= 0 for position in folded.values()):
        found = apply("Max", graph, found, _look_up(graph, _lower(graph, cells), folded))
    return graph.reshape(found, (graph.batch, 1))


def _words(graph: Graph, column: WordsColumn, cells: Tensor) -> Any:
    """``[batch, length]`` positions. Only ONNX Runtime has the operator that finds the words."""
    options = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": _WORD}
    shape = (graph.batch, graph.batch)  # The second size is not known, and is never used.
    words = graph.node(
        "Tokenizer", _lower(graph, cells), shape=shape, domain="com.microsoft", **options
    )
    known = {
        _ascii_lower(form): index
        for index, word in enumerate(column.vocabulary)
        for form in _capitalisations(word)
    }
    known |= {word: index for index, word in enumerate(column.vocabulary)}
    config = [(0, 0, 0), (0, column.length, 0)]
    found = pad(graph, _look_up(graph, words, known), np.array(-1), padding_config=config)
    return cut(graph, found, [0, 0], [0, column.length], (graph.batch, column.length))


def _capitalisations(text: str) -> set[str]:
    """The usual spellings of a folded text, where lowering its ASCII letters does not undo them."""
    forms = {text, text.upper().lower(), text.replace("ss", "ß")}
    if text.isascii():
        return forms
    return {case(form) for form in forms for case in (str, str.upper, str.title, str.capitalize)}


def _ascii_lower(text: str) -> str:
    return text.encode().lower().decode()


def _lower(graph: Graph, cells: Tensor) -> Tensor:
    # Any other locale would have to be installed wherever the file is run.
    return graph.node("StringNormalizer", cells, case_change_action="LOWER", locale="C")


def _look_up(graph: Graph, cells: Tensor, table: dict[str, int]) -> Tensor:
    """Each string's number, or -1."""
    keys, values = zip(
        *sorted(pair for pair in table.items() if pair[1] >= 0) or [("", -1)], strict=True
    )
    options = {"keys_strings": keys, "values_int64s": values, "default_int64": -1}
    return graph.node("LabelEncoder", cells, dtype=np.int64, domain="ai.onnx.ml", **options)


def _side_by_side(graph: Graph, blocks: list[Any], dtype: Any) -> Tensor:
    """Vectors and matrices, as the columns of one matrix."""
    parts = [graph.reshape(each, (graph.batch, (*each.shape, 1)[1])) for each in blocks]
    joined = []
    for _, run in itertools.groupby(parts, lambda part: part.dtype):  # Few casts, since each costs.
        joined.append(graph.cast(_concatenated(graph, list(run)), dtype))
    return _concatenated(graph, joined)


def _concatenated(graph: Graph, parts: list[Any]) -> Tensor:
    shape = (graph.batch, sum(part.shape[1] for part in parts))
    return graph.node("Concat", *parts, shape=shape, axis=1) if parts[1:] else parts[0]
