"""This package finds a checkpoint's files and reads its tensors."""
