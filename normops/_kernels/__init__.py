"""Triton code. `stages.normops_kernel` composes the steps in the other files."""
