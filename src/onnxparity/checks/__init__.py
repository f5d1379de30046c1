"""The ways in which one side can disagree with itself."""
