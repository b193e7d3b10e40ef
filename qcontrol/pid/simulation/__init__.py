"""Closed-loop simulation and step-response metrics."""
