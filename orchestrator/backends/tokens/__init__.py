"""Runs the router's attempts on another engine's workers, as token ids in and token ids out."""
