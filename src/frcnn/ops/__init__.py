"""Tuned tensor functions, each equal to a stock one."""
