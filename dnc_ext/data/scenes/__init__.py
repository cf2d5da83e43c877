"""Georeferenced images of any size."""
