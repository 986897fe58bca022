"""What kernels are built from: loops, the register tile and packing."""
