"""One comparison: its plan, its stages, and the report that they come to if no input fails."""
