"""Placement and the life cycle of a request."""
