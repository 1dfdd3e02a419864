"""Trained models: their metadata, their file format, loading and migration."""
