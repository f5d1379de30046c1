"""Whether two sides agree on one input. Only `judge.py` says so; the other files gather what it weighs."""
