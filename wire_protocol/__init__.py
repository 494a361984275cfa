"""Messages, settings, limits and errors that every process shares."""
