"""Showing, once for a pair, that one graph is the other plus roundings; and, on a few inputs, that it runs so."""
