"""Fixed-gain search, gain-table learning and controller selection."""
