"""The Llama family's tuned path on CUDA: Triton kernels, replayed as CUDA graphs."""
