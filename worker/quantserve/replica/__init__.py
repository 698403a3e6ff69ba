"""A whole replica: plan, ranks, engine and text joined, verified, and offered to Python and the API."""
