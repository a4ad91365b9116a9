"""What all operators share: their operands, their checks, the choice of the kernels, and fake kernels."""
