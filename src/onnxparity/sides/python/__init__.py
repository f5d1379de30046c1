"""A Python function as a side. A PyTorch module is such a side, with more capabilities."""
