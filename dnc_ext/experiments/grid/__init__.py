"""Grids of experiments: `reading` makes the cells, `queue` does them, `tables` shows them.

A kind of cell is a subclass of `cell.Cell`, and one entry in `reading.KINDS`.
"""
