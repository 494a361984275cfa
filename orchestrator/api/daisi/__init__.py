"""The Daisi inference API, over gRPC."""
