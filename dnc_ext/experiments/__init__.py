"""The research commands: grids, meta-training and pretraining."""
