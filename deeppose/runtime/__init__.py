"""Devices, compilation, batched inference and multi-process jobs."""
