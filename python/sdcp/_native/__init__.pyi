"""The Rust extension module."""

from . import kernels as kernels
from . import sampling as sampling
from . import wire as wire

# Of the code that is running. The metadata on disk may be a later install's, or absent.
__version__: str
