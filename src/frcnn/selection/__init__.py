"""Choosing which images of a large unlabelled folder to label next."""
