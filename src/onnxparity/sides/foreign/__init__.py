"""Models that are not ONNX: those of other frameworks, and the files that converters make for other runtimes."""
