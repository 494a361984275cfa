"""Ray places the worker groups, and restarts them."""
