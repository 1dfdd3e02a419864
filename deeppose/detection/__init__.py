"""Networks that predict boxes: a detector finds every instance, a localiser only the main one."""
