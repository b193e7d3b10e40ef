"""Tabular MDPs, value iteration and exact policy evaluation."""
