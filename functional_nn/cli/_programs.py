"""Keeps the programs that XLA compiles for a command, so that the next call starts sooner.

JAX's own cache runs whatever it finds in its folder, with no checksum, and never mends a file that
was cut short. So it gets a private temporary folder, which is filled from, and saved to, one
entry of the kind that holds compiled kernels, and is evicted as those are. Any trouble with it
costs only time.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import msgpack
import zstandard
from fnn_kernels.compiler.runtime.cache import Entry
from jax.experimental.compilation_cache import compilation_cache

_MAX_ENTRY_BYTES = 2**23


@contextmanager
def kept_programs(subject: str) -> Iterator[None]:
    """Shares compiled programs with other calls on ``subject``, such as a run's folder.

    The subject only groups them: JAX finds a program by a hash of all that decides it.
    """
    with ExitStack() as stack:
        settings = jax.config.values
        is_ours = (
            settings["jax_enable_compilation_cache"] and not settings["jax_compilation_cache_dir"]
        )
        if is_ours and os.name == "posix":
            with suppress(OSError):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fnn-")))
                entry = _entry(subject)
                programs = _unpack(entry, folder)
                stack.callback(_pack, entry, folder, programs)
                stack.enter_context(_caching_in(folder))
        yield


def _entry(subject: str) -> Entry:
    path = Entry.of(repr((subject, jax.__version__))).path  # Its name depends on the CPU too.
    return Entry(path.parent / "programs" / path.name)


def _unpack(entry: Entry, folder: Path) -> dict[str, bytes]:
    programs = msgpack.unpackb(packed) if (packed := entry.read()) else {}
    for name, program in programs.items():
        (folder / name).write_bytes(program)
    return programs


def _pack(entry: Entry, folder: Path, programs: dict[str, bytes]) -> None:
    with suppress(OSError, zstandard.ZstdError):
        new = {
            file.name: file.read_bytes() for file in folder.iterdir() if file.name not in programs
        }
        if new:
            kept, room = {}, _MAX_ENTRY_BYTES
            for program in new.values():
                zstandard.decompress(program)  # It fails if a full disk cut the file short.
            for name, program in (new | programs).items():  # The newest first.
                if len(program) <= room:
                    kept[name], room = program, room - len(program)
            entry.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.write(msgpack.packb(kept))


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    def use(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",  # Or the folder's name enters the hash.
    }
    usual = {name: jax.config.values[name] for name in settings}
    use(settings)
    try:
        yield
    finally:
        use(usual)
