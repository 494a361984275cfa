"""The plain torch backend, which is the base of the tuned ones and the oracle of their tests."""
