"""Continuous processes with dead time, linear and nonlinear."""
