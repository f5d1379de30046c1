"""Finding where two sides part.

Of two runs, the *base* is the one whose inner values are traced, and the *subject* is the one that is replayed on them.
Either may be the reference.
"""
