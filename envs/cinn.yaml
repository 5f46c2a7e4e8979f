# CINN, with all that it switches on. The base is the same, with `apply_cinn_pass` doing nothing.
# Nothing else is set: deterministic kernels, filled memory or an unused cache could each hide the fault.
compiler: cinn
env:
  ENABLE_CINN_IN_DY2ST: 1
  FLAGS_use_cinn: 1  # Paddle 3.0 and the static Executor need asking
