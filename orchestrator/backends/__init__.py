"""A backend tells the router how to drive the workers of one engine."""
