"""Loading, generating and varying inputs, and tying two sides to them."""
