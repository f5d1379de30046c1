"""The inputs that sides are tried on: the user's samples, generated ones, the search, and steps of decoding."""
