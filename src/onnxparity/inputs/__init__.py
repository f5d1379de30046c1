"""Loading, generating and varying the inputs that sides run on."""
