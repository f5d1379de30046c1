"""`--app`: two files or two folders, compared on a program's real calls and then in its own loop."""
