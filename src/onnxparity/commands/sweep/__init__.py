"""One comparison over many samples, or many comparisons: streamed, in parallel, and able to go on after a kill."""
