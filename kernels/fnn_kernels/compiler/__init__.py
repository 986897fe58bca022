"""A compiled CPU back end for Pallas: kernel jaxpr, to LLVM IR, to a call on XLA's thread pool."""

from fnn_kernels.compiler.call import MAX_ELEMENTS, compile_pallas_call, cpu_call, interpreted
from fnn_kernels.compiler.cpus import TILE_SETS, Cpu, current_cpu, use_cpu
from fnn_kernels.compiler.fusion import can_fuse, fuse, fusible
from fnn_kernels.compiler.hints import prefetch
from fnn_kernels.compiler.lowering.context import KernelError
from fnn_kernels.compiler.runtime.pool import SUPPORTED_HOST

__all__ = [
    "MAX_ELEMENTS",
    "SUPPORTED_HOST",
    "TILE_SETS",
    "Cpu",
    "KernelError",
    "can_fuse",
    "compile_pallas_call",
    "cpu_call",
    "current_cpu",
    "fuse",
    "fusible",
    "interpreted",
    "prefetch",
    "use_cpu",
]
