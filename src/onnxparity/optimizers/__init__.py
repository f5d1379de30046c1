"""The optimizers that `optimize` drives, each with the names of its passes and a way to leave some out."""
