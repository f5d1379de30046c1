"""One comparison: its plan, its stages, and its record."""
