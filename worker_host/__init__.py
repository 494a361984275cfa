"""One rank as a process: its I/O thread, its step loop and the Ray actor around it."""
