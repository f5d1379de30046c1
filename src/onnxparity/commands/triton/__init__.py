"""The check of a Triton configuration."""
