"""Ordering policies, classical baselines and their simulation."""
