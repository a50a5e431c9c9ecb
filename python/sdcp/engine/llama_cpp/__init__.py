"""llama.cpp as a `Scorer`, through the C interface in llama-cpp-python."""
