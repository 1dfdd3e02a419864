"""Training smaller and faster models: distillation, pruning and token dropping."""
