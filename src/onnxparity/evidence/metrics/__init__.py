"""Each output's error and its task's metrics, on one sample and over all of them."""
