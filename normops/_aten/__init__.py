"""The switch, and ATen's signatures and semantics, in a file for each op.

An override is a function with its op's arguments, which returns a spec or declines the call. It
runs once for each distinct call, and `_runtime/router.py` does the rest.
"""
