"""The parts that the backends of all engines with an HTTP server share."""
