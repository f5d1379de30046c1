"""Pairing the values of two graphs, which cuts both into small regions.

Of two runs, one is *traced*, which gives its inner values, and the other is *replayed* on those. Either may be the
reference.
"""
