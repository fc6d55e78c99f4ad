"""Plan a gather: one pass over memory for a run of ops that move values or are pointwise."""
