"""Tabular reinforcement learning and dynamic programming for any plant, independent of domain."""
