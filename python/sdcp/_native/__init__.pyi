"""The Rust extension module."""

from . import kernels as kernels
from . import sampling as sampling
from . import wire as wire
