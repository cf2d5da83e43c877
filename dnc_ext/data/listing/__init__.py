"""Which images a set has, and where each comes from."""
