"""From LLVM IR to machine code, and from machine code into this process."""

import functools
import threading
from typing import Any, NamedTuple

from llvmlite import binding as llvm

_lock = threading.RLock()  # Target machines and the engine are not thread-safe.


class Target(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    name: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def identity() -> str:
    """Everything besides the IR that decides the machine code."""
    return repr((host(), llvm.llvm_version_info))


def _new_machine(target: Target) -> Any:
    # Otherwise LLVM splits the 16-bit dot instruction in two, and runs out of registers.
    tuning = ["+fast-dpwssd"] if target.triple.startswith("x86") else []
    features = ",".join(filter(None, [target.features, *tuning]))
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.name, features=features, opt=2, jit=True
    )


_machine = functools.cache(_new_machine)


def _optimised(text: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Kernels arrive unrolled and vectorised, so the lightest pipeline is enough.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def compile_object(text: str) -> bytes:
    """An object file for this machine."""
    with _lock:
        return _machine(host()).emit_object(_optimised(text, host()))


def assembly(text: str, target: Target | None = None) -> str:
    """The assembly listing for this machine, or for another."""
    with _lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = target or host()
        return _machine(target).emit_assembly(_optimised(text, target))


@functools.cache
def _engine() -> Any:
    machine = _new_machine(host())  # The engine takes ownership of it.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # XLA's threads may still be inside our code while the interpreter shuts down.
    engine.detach = engine.close = lambda: None
    return engine


def load(object_file: bytes, symbol: str) -> int:
    """Links an object file into the process for good, and returns a function's address."""
    with _lock:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(object_file))
        _engine().finalize_object()
        return _engine().get_function_address(symbol)
