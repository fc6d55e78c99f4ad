"""Triton code. `schedules.normops_kernel` composes the steps in the other files."""
