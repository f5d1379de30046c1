"""The code that touches a user's PyTorch module. It runs in a worker, or in the caller's process for a live module."""
