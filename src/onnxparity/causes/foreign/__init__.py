"""The causes that only a foreign model can have."""
