"""Pure functions from a QuantModel to the objects that run it."""
