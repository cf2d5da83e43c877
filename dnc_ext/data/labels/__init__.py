"""Which image has which class, from folders and from tables."""
