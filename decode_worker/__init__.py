"""The decode phase: admission of handoffs, forks and pre-emption."""
