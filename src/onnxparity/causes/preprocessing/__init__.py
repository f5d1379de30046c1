"""The cause `preprocessing`: the usual changes of an input or an output, the search among them, and the finding."""
