"""How well a candidate does its job, where a float16 or quantized one loses accuracy, and how to get it back."""
