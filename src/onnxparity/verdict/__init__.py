"""The record of a comparison, the criteria, and the judge. Nothing here runs a model."""
