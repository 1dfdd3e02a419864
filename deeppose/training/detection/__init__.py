"""Training of detectors and localisers, in the same loop as a cascade's stages."""
