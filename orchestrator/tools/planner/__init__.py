"""The real routing and scheduling code, run on a simulated clock."""
