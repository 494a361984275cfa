"""What the gRPC dialects share. Only `--grpc-port` imports it."""
