"""From tensors to launches: describe the problem, plan it, allocate and launch."""
