"""Metrics and confidence intervals, for prediction files and for models."""
