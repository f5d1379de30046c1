"""The things that can be compared: a program, a runtime and its options."""
