"""Adapters for numpy, pandas, matplotlib and scikit-learn."""
