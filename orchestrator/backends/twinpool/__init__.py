"""This backend drives Twinpool's own ranks."""
