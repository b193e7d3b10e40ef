"""State discretization: buckets, clipping and their compiled look-up."""
