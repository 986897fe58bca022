"""Configs as TOML: finding, overriding, checking and writing them."""

import difflib
import reprlib
import shlex
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from functional_nn._shipped import shipped_configs
from functional_nn._wording import advise
from functional_nn.data import ARRAY_SUFFIXES, WORKBOOK_SUFFIXES, read_text
from functional_nn.training.config._config import Config
from functional_nn.training.config._registry import DATA, MODELS

Overrides = Iterable[str] | Mapping[str, Any]

_KINDS: dict[str, dict[Any, Any]] = {
    "data": {kind.__struct_config__.tag: kind for kind in DATA},
    "model": {kind.__struct_config__.tag: kind for kind in MODELS},
}


def find_config(name: str | Path) -> Path:
    """The file that ``name`` means: itself, a shipped config, or the config in a run's folder."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    for candidate in (path, shipped.get(str(name).removesuffix(".toml")), path / "config.toml"):
        if candidate and candidate.is_file():
            return candidate
    if path.is_dir():
        command = _how_to_train("images_cnn", name)
        raise FileNotFoundError(f"{name} holds no run. To train on images in it: {command}")
    close = difflib.get_close_matches(str(name), shipped, 1)
    lister = advise(python="training.shipped_configs()", command="`fnn configs`")
    advice = f"Did you mean {close[0]}?" if close else f"{lister} lists those."
    raise FileNotFoundError(f"{name} is neither a file nor a shipped config. {advice}")


def read_config(name: str | Path | None, overrides: Overrides = ()) -> Config:
    """The config in a file, or the defaults for None, with ``overrides`` applied.

    Overrides are ``"train.epochs=3"`` strings or a ``{"train.epochs": 3}`` mapping.
    """
    settings: dict[str, Any] = {}
    if name is not None:
        path = find_config(name)
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES, *ARRAY_SUFFIXES):
            raise ValueError(
                f"{name} is data, not a config. Try: {_how_to_train('table_mlp', name)}"
            )
        try:
            settings = _flatten(tomllib.loads(read_text(path)))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from error
    typed = not isinstance(overrides, Mapping)
    changes = _flatten(
        overrides if isinstance(overrides, Mapping) else dict(map(split_setting, overrides))
    )
    for section in _KINDS:
        kind = f"{section}.kind"
        if kind in changes and changes[kind] != settings.get(kind):
            # The file's keys belong to the kind that is being replaced.
            settings = {k: v for k, v in settings.items() if not k.startswith(f"{section}.")}
    settings |= changes
    types = _key_types(settings)
    tables: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in types:
            raise ValueError(f"Unknown key {key}. Did you mean {_nearest(key, types)}?")
        convert = parse_setting if typed and key in changes else convert_setting
        value = convert(key, value, types[key])
        *parents, last = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value
    try:
        return msgspec.convert(tables, Config, dec_hook=_to_path)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from error


def config_settings(config: Config) -> dict[str, Any]:
    """Every value that is set, by dotted key."""
    return _flatten(_tables(config))


def config_text(config: Config) -> bytes:
    """TOML that reads back as ``config``, with every default spelt out."""
    return msgspec.toml.encode(_tables(config))


def split_setting(text: str) -> tuple[str, str]:
    """The two sides of ``KEY=VALUE``."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not a setting. Write KEY=VALUE, such as train.epochs=3.")
    return key.strip(), value


def parse_setting(key: str, text: str, annotation: Any) -> Any:
    """A value typed on the command line, where text needs no quotes and lists no brackets."""
    readings: list[Any] = [text, [item.strip() for item in text.split(",")]]
    for source in (f"[{text}]", text.lower() if text.lower() in ("true", "false") else text):
        try:
            readings.insert(0, tomllib.loads(f"value = {source}")["value"])
        except tomllib.TOMLDecodeError:
            continue
    # A list is the last resort, unless it was written as one.
    readings.sort(key=lambda value: isinstance(value, list) and not text.startswith("["))
    errors = []
    for reading in readings:
        try:
            return convert_setting(key, reading, annotation)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _how_to_train(config: str, path: str | Path) -> str:
    return advise(
        python=f"training.train({config!r}, {{'data.path': {str(path)!r}}})",
        command=f"fnn train {config} data.path={shlex.quote(str(path))}",
    )


def _tables(config: Config) -> dict[str, Any]:
    def without_none(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: without_none(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    return without_none(msgspec.to_builtins(config, enc_hook=str))


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in table.items():
        # Below a section's own keys, the names are the user's.
        parts = (prefix + name.strip()).split(".", 2)
        key = ".".join([part.lower() for part in parts[:2]] + parts[2:])
        settings |= _flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return settings


def _key_types(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The type of each key that is valid for the kinds of data and model in ``settings``."""
    types: dict[str, Any] = {}
    for field in msgspec.structs.fields(Config):
        name, section = field.name, field.type
        if name in _KINDS:
            types[f"{name}.kind"] = typing.Literal[*_KINDS[name]]
            if not any(key.startswith(f"{name}.") for key in settings):
                continue
            if f"{name}.kind" not in settings:
                raise ValueError(f"{name}.kind is missing. Choose from {', '.join(_KINDS[name])}.")
            kind = convert_setting(f"{name}.kind", settings[f"{name}.kind"], types[f"{name}.kind"])
            section = _KINDS[name][kind]
        elif not isinstance(field.default, msgspec.Struct):
            types[name] = section
            continue
        for member in msgspec.structs.fields(section):
            key = f"{name}.{member.name}"
            types[key] = member.type
            choices = (member.type, *typing.get_args(member.type))
            if any(typing.get_origin(choice) is dict for choice in choices):
                types |= {inner: Any for inner in settings if inner.startswith(f"{key}.")}
    return types


def convert_setting(key: str, value: Any, annotation: Any) -> Any:
    """A Python value as that type, or an error that names the key."""
    value = value.item() if isinstance(value, np.generic) else value
    is_optional = typing.get_args(annotation)[1:] == (type(None),)
    required = typing.get_args(annotation)[0] if is_optional else annotation
    if typing.get_origin(required) is typing.Literal:
        choices = typing.get_args(required)
        value = value.strip().lower() if isinstance(value, str) else value
        if value not in choices:
            raise ValueError(f"{key} = {value!r}: choose from {', '.join(map(str, choices))}.")
    try:
        return msgspec.convert(value, annotation, dec_hook=_to_path)
    except msgspec.ValidationError as error:
        problem = str(error).split(" - at ")[0].replace(" | null", "").replace("`", "")
        raise ValueError(
            f"{key} = {reprlib.repr(value)}: {problem[0].lower()}{problem[1:]}."
        ) from error


def _to_path(annotation: type, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | Path):
        raise TypeError(f"Expected a path, got {type(value).__name__}; a frame goes in data=")
    return Path(value).expanduser().absolute()


def _nearest(key: str, valid: Iterable[str]) -> str:
    def likeness(other: str) -> float:
        whole = difflib.SequenceMatcher(None, key, other).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], other.split(".")[-1]).ratio()
        initials = "".join(word[0] for word in other.split(".")[-1].split("_") if word)
        return whole + 2 * max(last, key.split(".")[-1] == initials)

    return max(valid, key=likeness)
