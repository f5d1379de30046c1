"""The smallest models and inputs that show a fault, and the script that runs them."""
