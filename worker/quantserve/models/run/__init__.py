"""The forward pass, written in `Ops`, views and collectives alone so that a backend can capture it."""
