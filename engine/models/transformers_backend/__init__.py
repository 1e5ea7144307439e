"""Any other decoder that transformers knows: its own modules, on one rank, with our attention and matrices."""
