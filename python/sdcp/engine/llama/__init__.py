"""The Llama family's configuration and weights, for the CPU and torch paths alike."""
