"""Showing a report, from what `findings` holds and nothing else."""
