"""Scores a recipe over many sets and backbones. `python -m bench.study --help` says how."""
