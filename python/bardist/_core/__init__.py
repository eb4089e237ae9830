"""Rows, input conversion, broadcasting and the quantities of a batch of distributions."""
