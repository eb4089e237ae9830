"""A package, so that this conftest.py does not take the name of the one above."""
