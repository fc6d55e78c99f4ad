"""Trace a module's `forward` into an FX graph, and into the guards under which that graph is valid.

The tracer interprets a small part of Python and refuses the rest. It never runs the model's code.
It reaches the model's objects only through `heap.py`, which guards each read and records each
write. So a trace depends on nothing that is unguarded, and tracing changes nothing.
"""
