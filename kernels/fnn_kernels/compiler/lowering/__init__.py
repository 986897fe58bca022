"""From a kernel's jaxpr to LLVM IR."""
