"""Gathering what the judge asks for. Nothing here gives a verdict."""
