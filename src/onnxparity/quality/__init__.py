"""What a float16 or quantized candidate costs in accuracy, where that comes from, and how to get it back."""
