"""Data sets on disk, made to fit a trainer."""
