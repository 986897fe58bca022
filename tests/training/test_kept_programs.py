"""Commands reuse compiled programs, and trouble with the cache costs only time."""

import os

import jax
import numpy as np
import pytest
from fnn_kernels.compiler.runtime import cache

from functional_nn.cli import _programs


@pytest.fixture
def is_reused(tmp_path, monkeypatch):
    """Compiles a program afresh, checks its result, and tells whether it came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    def call(subject="run"):
        events.clear()
        with _programs.kept_programs(subject):
            assert jax.jit(lambda x: 2 * x + 1)(np.float32(3)) == 7
        assert jax.config.jax_compilation_cache_dir is None
        return "/jax/compilation_cache/cache_hits" in events

    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    jax.monitoring.register_event_listener(listen)
    jax.config.update("jax_enable_compilation_cache", True)
    yield call
    jax.config.update("jax_enable_compilation_cache", False)
    jax.monitoring.unregister_event_listener(listen)


@pytest.mark.filterwarnings("error")
def test_a_damaged_or_foreign_entry_is_compiled_again(is_reused, tmp_path, monkeypatch):
    assert [is_reused(), is_reused()] == [False, True]
    (entry,) = (tmp_path / "kernels/programs").iterdir()
    good = entry.read_bytes()
    for damaged in (good[:-9], good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]):
        entry.write_bytes(damaged)
        assert [is_reused(), is_reused()] == [False, True]
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert not is_reused()
    monkeypatch.setenv("FNN_CACHE_DIR", str(entry / "below a file"))
    assert not is_reused()


def test_the_cache_is_bounded_and_can_be_turned_off(is_reused, tmp_path, monkeypatch):
    def in_a_new_process(subject):
        cache._trim.cache_clear()
        for path in entry.parent.iterdir():  # Or two calls may share a tick of the clock.
            os.utime(path, (0, path.stat().st_mtime - 60))
        return is_reused(subject)

    assert not is_reused("a")
    (entry,) = (tmp_path / "kernels/programs").iterdir()
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * entry.stat().st_size)
    assert list(map(in_a_new_process, "bacab")) == [False, True, False, True, False]
    assert len(list(entry.parent.iterdir())) == 2
    monkeypatch.setattr(_programs, "_MAX_ENTRY_BYTES", 10)
    assert [is_reused("d"), is_reused("d")] == [False, False]
    jax.config.update("jax_enable_compilation_cache", False)
    assert not is_reused("b")
