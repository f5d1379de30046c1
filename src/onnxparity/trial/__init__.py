"""Two sides on one input: the names that tie them together, and each run made at most once."""
