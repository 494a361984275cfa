"""The runner turns a batch into forward passes and draws."""
