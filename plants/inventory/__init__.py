"""Single-item inventory dynamics, demand distributions and the finite plant."""
