"""The name under which configurations ask for the built-in engine."""

from sdcp.engine.load import load

__all__ = ["load"]
