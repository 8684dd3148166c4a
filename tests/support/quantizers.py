"""Imports bitsandbytes as the package does, for the process that ranks are forked from."""

from drivetrain.kernels.quantization import bitsandbytes

bitsandbytes()
