"""Offline Q-learning from logged transitions."""
