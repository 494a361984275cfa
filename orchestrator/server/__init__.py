"""A server joins the dialects, the router and its workers in one process, and runs them."""
