"""These tools measure or plan a deployment, and take no part in serving."""
