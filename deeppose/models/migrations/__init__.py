"""Conversion of earlier stored formats at load time. No other package knows of those formats."""
