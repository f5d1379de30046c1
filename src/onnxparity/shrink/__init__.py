"""Reproductions: the least that still shows a fault, with a script that needs none of this package."""
