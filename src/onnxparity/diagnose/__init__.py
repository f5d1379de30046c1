"""One trial, from two runs to a verdict with its findings: the order in which `locate` and `explain` are asked."""
