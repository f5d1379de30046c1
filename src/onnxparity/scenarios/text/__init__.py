"""Inputs of language and speech models: prompts and recordings, what a decoder takes beside them, and its decoding."""
