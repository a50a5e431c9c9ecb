"""The cache daemon, and the client through which a role reaches it."""

import os

# gRPC reads these as it loads. Otherwise it writes to stderr when a peer goes away and whenever
# the process starts a child; our children exec at once and need no fork handlers.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
