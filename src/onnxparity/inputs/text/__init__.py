"""Prompts, sounds and their decoding."""
