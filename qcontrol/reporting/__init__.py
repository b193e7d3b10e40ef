"""Figures, HTML pages, text tables and progress bars, built from plain data."""
