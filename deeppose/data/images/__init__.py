"""Finding and decoding images and videos, and packing images for compiled code."""
