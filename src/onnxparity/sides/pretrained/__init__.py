"""Model folders as sides: a Transformers model, and the ONNX files that Optimum or onnxruntime-genai made from one."""
