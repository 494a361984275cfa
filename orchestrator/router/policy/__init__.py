"""Policies decide where and when a request runs. They do no I/O."""
