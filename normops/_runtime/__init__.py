"""From an op's arguments to a cached plan, and from the plan to launches."""
