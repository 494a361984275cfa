"""What a model takes besides token ids: embeddings, pictures and the inputs of its hook."""
