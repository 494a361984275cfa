"""The code that the gRPC dialects share. It is imported only with `--grpc-port`."""

import os

# The router forks only to run other programs, and gRPC would print a line each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
