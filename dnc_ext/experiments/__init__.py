"""Grids, meta-training and pretraining, and the commands that explain and compare results."""
