"""Direct preference optimisation on fixed pairs."""
