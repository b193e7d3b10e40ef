"""Sales histories and stock files to item-by-period arrays."""
