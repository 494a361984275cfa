"""Model families are built from these layers."""
