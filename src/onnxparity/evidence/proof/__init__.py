"""Proving that a float16 or quantized graph is the other side plus roundings, and auditing its kernels."""
