"""The causes that take a PyTorch module to test."""
