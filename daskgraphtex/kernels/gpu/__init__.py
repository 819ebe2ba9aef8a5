"""GPU kernels in Triton. They run on torch's current device and stream."""
