"""Runs side by side, or two predictions files row by row."""
