"""Loading, checking, cutting and splicing ONNX graphs. Nothing here runs one."""
