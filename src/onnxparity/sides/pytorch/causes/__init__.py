"""The causes that take a PyTorch module to test. `causes.registry` lists them among the others."""
