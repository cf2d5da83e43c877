"""The atom convolution: its kernels, the table that lists them, and the choice among them."""
