"""What the commands do, each told as a short story that calls the floors below."""
