"""Training: one loop for every recipe and every stage, generic over samplers and losses."""
