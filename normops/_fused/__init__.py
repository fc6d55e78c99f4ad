"""The differentiable fused norm behind both options, InstanceNorm, `functional` and graphs."""
