"""Finding where two sides part.

Of two runs, the *base* is the one whose inner values are trusted as a ruler, and the *subject* is
the one that is replayed on them. The base is the reference, unless the candidate is the finer ruler.
"""
