"""What a model takes besides token ids: embeddings, images and the inputs of its hook."""
