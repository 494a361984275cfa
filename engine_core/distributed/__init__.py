"""A model is split over processes, which exchange activations by collectives."""
