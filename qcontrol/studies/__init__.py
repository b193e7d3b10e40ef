"""Studies of how the discretization and each learning option affect the cost."""
