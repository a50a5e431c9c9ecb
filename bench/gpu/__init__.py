"""The CUDA tests and benchmarks, on random weights. `make gpu-bundle` packs them for travel."""
