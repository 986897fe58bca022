"""The layout of XLA's FFI structures, read from the C header that jaxlib ships.

Nothing about them is hard-coded, so a jaxlib that moves a field cannot make us read the wrong one.
"""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import jax

_SUPPORTED_MAJOR_VERSION = 0
_SCALARS = {
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int": ctypes.c_int,
}


@functools.cache
def _header() -> str:
    text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    text = re.sub(r"//.*", "", text)
    return re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)


def _find(pattern: str, what: str) -> str:
    match = re.search(pattern, _header())
    if match is None:
        raise RuntimeError(f"The FFI header of jaxlib {jax.__version__} does not define {what}.")
    return match[1]


def version() -> tuple[int, int]:
    major, minor = (
        int(_find(rf"#define XLA_FFI_API_{part} (\d+)", "its version"))
        for part in ("MAJOR", "MINOR")
    )
    if major != _SUPPORTED_MAJOR_VERSION:
        raise RuntimeError(f"jaxlib's FFI is version {major}.{minor}, but kernels need 0.x.")
    return major, minor


def constant(name: str) -> int:
    return int(_find(rf"XLA_FFI_{name} = (\d+)", name))


@functools.cache
def _type(name: str) -> Any:
    if name in _SCALARS:
        return _SCALARS[name]
    if re.search(rf"typedef enum \{{[^}}]*\}} {name};", _header()):
        return ctypes.c_int
    if alias := re.search(rf"typedef (\w+) {name};", _header()):
        return _type(alias[1])
    declarations = _find(rf"struct {name} \{{([^}}]*)\}}", name).split(";")[:-1]
    fields = [
        (words[-1], ctypes.c_void_p if "*" in line else _type(words[-2]))
        for line in declarations
        if (words := re.findall(r"\w+", line))
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def size(struct: str) -> int:
    """The size in bytes of ``XLA_FFI_<struct>``."""
    return ctypes.sizeof(_type(f"XLA_FFI_{struct}"))


def offset(path: str) -> int:
    """The offset in bytes of a field, such as ``"CallFrame.args.size"``."""
    name, *fields = path.split(".")
    struct, total = _type(f"XLA_FFI_{name}"), 0
    for field in fields:
        if not hasattr(struct, field):
            raise RuntimeError(f"The FFI header of jaxlib {jax.__version__} has no {path}.")
        total += getattr(struct, field).offset
        struct = dict(struct._fields_)[field]
    return total
