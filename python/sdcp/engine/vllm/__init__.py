"""vLLM's engine core as a `Stepper` for verifiers, and its executor as a `Scorer` for drafters.

No other package imports vLLM. Import `load` first: it sets the environment.
"""
