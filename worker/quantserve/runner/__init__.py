"""What a rank does: hold its share of the model, and run the leader's steps on it."""
