"""One file for each command, and what they share. `pipeline` is the comparison itself."""
