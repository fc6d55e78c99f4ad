"""From a spec and a device to a launch plan. Pure: it imports neither torch nor Triton."""
