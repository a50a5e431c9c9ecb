"""Wires the roles together: in one process, in a process each, or one role of many on a host."""

from sdcp.cluster.local import LocalCluster
from sdcp.config.settings import Settings

__all__ = ["LocalCluster", "Settings"]
