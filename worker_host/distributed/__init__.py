"""The processes of a TP group are started, and kept in step, by their leader."""
