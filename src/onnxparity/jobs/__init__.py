"""One file for each command, and for what follows a verdict: `--fix`, `--repro` and the result."""
