"""Vertex AI's ComputeTokens and CountTokens, over REST and gRPC."""
