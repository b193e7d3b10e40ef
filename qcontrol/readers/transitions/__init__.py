"""Logged transitions to state, action and reward arrays."""
