"""Delimited text, workbooks and data frames to named, typed columns."""
