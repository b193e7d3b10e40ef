"""Demand forecasts from a sales matrix."""
