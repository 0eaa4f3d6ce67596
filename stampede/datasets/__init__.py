"""Logged data, read in pieces, checked, and laid out as replay rows."""
