"""Models behind a server that speaks the Open Inference Protocol, such as Triton."""
