"""The FFI runtime, the disk cache and the generated code."""

import ctypes
import gc
import mmap
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.blocks import register_tile
from fnn_kernels.blocks.loops import floats
from fnn_kernels.compiler import TILE_SETS, cpu_call, current_cpu, interpreted, prefetch, use_cpu
from fnn_kernels.compiler.program import Program
from fnn_kernels.compiler.runtime import background, cache, codegen, ffi_header
from fnn_kernels.reductions import sums
from jax.experimental import pallas as pl


def scaled(factor, steps=16):
    def kernel(x_ref, y_ref, scratch_ref):
        step = pl.program_id(0)
        prefetch(x_ref, (step + 1, 0))
        scratch_ref[...] = x_ref[step]
        y_ref[step] = scratch_ref[...] * factor

    return cpu_call(kernel, floats(steps, 8), grid=steps, scratch_shapes=[(8,)])


@pytest.mark.skipif(ctypes.sizeof(ctypes.c_void_p) != 8, reason="offsets are for 64 bits")
def test_the_header_parser_finds_what_a_c_compiler_would():
    assert ffi_header.version() >= (0, 3)
    assert ffi_header.offset("CallFrame.args.args") == 72
    assert ffi_header.offset("CallFrame.rets.rets") == 112
    assert ffi_header.offset("Buffer.data") == 24
    assert ffi_header.offset("Api.XLA_FFI_ThreadPool_Schedule") == 136
    with pytest.raises(RuntimeError, match=r"has no Buffer\.colour"):
        ffi_header.offset("Buffer.colour")


def test_threads_compile_and_call_at_once():
    x = np.arange(128, dtype=np.float32).reshape(16, 8)

    def work(thread):
        function = jax.jit(scaled(thread // 2))
        return all(np.array_equal(function(x), x * (thread // 2)) for _ in range(200))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_million_calls_leak_nothing():
    negate = scaled(-1, steps=2)
    repeat = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, lambda _, x: negate(x), x))
    repeat(jnp.ones((2, 8)), 1000).block_until_ready()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert (repeat(jnp.ones((2, 8)), 10**6 + 1) == -1).all()
    fresh_pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert fresh_pages < 30_000  # Leaking each call's job would touch 130,000.


HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(
    not HUGE_PAGES.exists() or "[never]" in HUGE_PAGES.read_text(), reason="needs huge pages"
)
def test_a_large_result_takes_few_page_faults():
    def kernel(y_ref):
        y_ref[pl.program_id(0)] = jnp.ones(64)

    def huge_faults():
        counts = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
        return int(counts["thp_fault_alloc"]) + int(counts["thp_fault_fallback"])

    fill = jax.jit(cpu_call(kernel, floats(2**18, 64), grid=2**18))
    fill().block_until_ready()
    before = huge_faults()
    assert np.asarray(fill()).all()
    assert huge_faults() - before >= 2**26 // (mmap.PAGESIZE**2 // 8) - 2


def test_scratch_that_cannot_be_had_is_an_error(monkeypatch, tmp_path):
    def kernel(y_ref):
        y_ref[...] = jnp.zeros(8)

    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Program, "scratch_offsets", lambda _: [2**60])
    with pytest.raises(Exception, match="could not allocate its working memory"):
        cpu_call(kernel, floats(8))().block_until_ready()


def test_the_cache_rebuilds_damage_and_survives_a_bad_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    entry = cache.Entry.of("key")
    assert entry.read() is None
    assert entry.write(b"first") == entry.read() == b"first"
    assert list((tmp_path / "kernels").iterdir()) == [entry.path]
    for damaged in (entry.path.read_bytes()[:-1], b""):
        entry.path.write_bytes(damaged)
        assert entry.read() is None
    assert entry.write(b"rebuilt") == entry.read() == b"rebuilt"
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "identity", lambda: "another processor")
        assert cache.Entry.of("key").read() is None
    monkeypatch.setenv("FNN_CACHE_DIR", str(entry.path / "below a file"))
    assert cache.Entry.of("key").write(b"uncached") == b"uncached"


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    used, unused, new = map(cache.Entry.of, ("used", "unused", "new"))
    for age, entry in enumerate((used, unused)):
        entry.write(bytes(1000))
        os.utime(entry.path, (age, age))
    assert used.read()
    cache._trim.cache_clear()
    new.write(bytes(1000))
    assert [bool(entry.read()) for entry in (used, unused, new)] == [True, False, True]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_call_waits_for_its_code_and_fails_without_it(tmp_path, monkeypatch):
    x, compile_object = np.ones((16, 8), np.float32), codegen.compile_object
    before = sys.getswitchinterval()

    def slowly(text):
        time.sleep(0.3)
        return compile_object(text)

    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(codegen, "compile_object", slowly)
    assert (scaled(1234)(x) == 1234).all()
    monkeypatch.setattr(codegen, "compile_object", lambda text: compile_object("nonsense"))
    with pytest.raises(Exception, match="could not be compiled"):
        scaled(4321)(x).block_until_ready()
    assert gc.isenabled()
    assert sys.getswitchinterval() == pytest.approx(before, rel=0.01)


def test_compiling_resumes_after_an_interruption(tmp_path, monkeypatch):
    x = np.ones((16, 8), np.float32)
    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background, "_free_stubs", [])
    interrupted = mock.patch.object(background, "_bank", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        scaled(2468)(x)
    assert (scaled(2468)(x) == 2468).all()


def test_ctrl_c_while_a_call_waits_for_its_code_is_an_interrupt(tmp_path, monkeypatch):
    x, compile_object = np.ones((16, 8), np.float32), codegen.compile_object
    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path))
    assert (scaled(1357)(x) == 1357).all()  # Whatever a first kernel sets up is now there.
    calling = threading.Event()

    def interrupted(text):
        calling.wait(60)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return compile_object(text)

    monkeypatch.setattr(codegen, "compile_object", interrupted)
    call = jax.jit(scaled(1358)).lower(x).compile()
    with pytest.raises(KeyboardInterrupt):
        calling.set()
        call(x).block_until_ready()
        time.sleep(60)  # An interrupt that was lost ends here, and fails the test.
    assert (call(x) == 1358).all()


def test_a_warm_call_follows_the_settings_around_it():
    def kernel(y_ref):
        y_ref[0] = current_cpu().lanes

    @jax.jit
    def lanes():
        return cpu_call(kernel, jax.ShapeDtypeStruct((1,), np.int32))()[0]

    other = TILE_SETS["avx2" if current_cpu().lanes != 8 else "neon"]
    for _ in range(2):
        with use_cpu(other):
            assert lanes() == other.lanes
        assert lanes() == current_cpu().lanes
        with interpreted():
            assert "fnn_kernel" not in lanes.lower().as_text()
        assert "fnn_kernel" in lanes.lower().as_text()


def test_only_the_package_s_own_kernels_skip_tracing():
    ours = [cache.fingerprint(partial(sums.column_sums, option)) for option in (1, 1.0, True, 1)]
    assert len(set(ours)) == 3
    assert None not in ours
    assert cache.fingerprint(scaled) is None
    assert cache.fingerprint(partial(sums.column_sums, lambda: 0)) is None


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("name", "target", "multiply"),
    [
        ("avx2", (X86, "haswell"), "vfmadd"),
        ("avx2", (X86, "znver3"), "vfmadd"),
        ("avx512", (X86, "skylake-avx512"), "vfmadd.*zmm"),
        ("avx512", (X86, "znver4"), "vfmadd.*zmm"),
        ("neon", (ARM, "neoverse-n1"), "fmla"),
        ("portable", (X86, "x86-64"), "mulps"),
    ],
)
def test_no_register_tile_spills(name, target, multiply):
    def kernel(a_ref, b_ref, c_ref):
        zeros = jnp.zeros(c_ref.shape)
        c_ref[...] = register_tile.product(256, lambda k: a_ref[:, k], lambda k: b_ref[k], zeros)

    cpu, stack = TILE_SETS[name], r"%r[sb]p\)|\[sp"
    for vectors, rows in enumerate(cpu.tile_rows, 1):
        width = vectors * cpu.lanes
        with use_cpu(cpu):
            traced = jax.make_jaxpr(cpu_call(kernel, floats(rows, width)))
            (call,) = traced(floats(rows, 256), floats(256, width)).eqns
        listing = codegen.assembly(call.params["program"].module_ir(), codegen.Target(*target))
        (body,) = re.findall(r"(?s)^(\.LBB0_\d+):(.*?)\s\1$", listing, re.MULTILINE)
        assert len(re.findall(multiply, body[1])) in (2 * rows * vectors, 4 * rows * vectors)
        assert not re.search(stack, body[1]), (rows, vectors)


DIGEST_OF_GRADIENTS = """
import hashlib, os, sys
if sys.argv[1] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from functional_nn import ops

def results(x, kernel):
    bias = kernel[0, 0, 0]
    y, pullback = jax.vjp(lambda *xs: ops.conv2d(*xs, activation="relu"), x, kernel, bias)
    return y, *pullback(y)

rng, run = np.random.default_rng(0), jax.jit(results)
arrays = [rng.standard_normal(shape, np.float32) for shape in [(64, 14, 14, 20), (3, 3, 20, 20)]]
print(*{hashlib.sha256(b"".join(y.tobytes() for y in run(*arrays))).hexdigest() for _ in range(20)})
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to limit the cores")
@pytest.mark.slow
def test_processes_sharing_caches_get_the_same_bits_on_any_cores(tmp_path):
    environment = os.environ | {
        "FNN_CACHE_DIR": str(tmp_path / "kernels"),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def digests(cores):
        command = [sys.executable, "-c", DIGEST_OF_GRADIENTS, cores]
        return subprocess.check_output(command, env=environment, timeout=300).split()

    with ThreadPoolExecutor(2) as pool:
        cold = list(pool.map(digests, ["one core", "all cores"]))
    assert any((tmp_path / "programs").iterdir())
    assert cold == [digests("all cores")] * 2
    assert len(cold[0]) == 1
