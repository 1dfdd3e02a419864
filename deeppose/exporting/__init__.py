"""Export of a cascade as a single program that runs without this package."""
