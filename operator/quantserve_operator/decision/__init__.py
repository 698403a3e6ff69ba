"""Pure functions from what was observed of a model to its status and what to do. decide.py joins them."""
