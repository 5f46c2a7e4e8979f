# CINN's graph rewrites, with each fused group unfolded into ordinary ops again.
extends: cinn
env:
  FLAGS_enable_fusion_fallback: 1
