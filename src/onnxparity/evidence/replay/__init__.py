"""Running each region alone, and finding those at fault."""
