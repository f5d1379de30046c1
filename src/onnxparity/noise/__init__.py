"""How far rounding can move a value, and so whether two values agree."""
