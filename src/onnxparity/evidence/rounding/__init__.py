"""How much error rounding explains."""
