"""Tests of one side by itself: validity, other sizes, finite values, and a Triton configuration."""
