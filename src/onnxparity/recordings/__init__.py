"""Recordings of a program's calls: how they are made, stored and read. docs/recording-format.md has the format."""
