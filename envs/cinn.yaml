# CINN, with all that it switches on. The base is the same, with `apply_cinn_pass` doing nothing.
compiler: cinn
env:
  ENABLE_CINN_IN_DY2ST: 1
  FLAGS_use_cinn: 1                  # Paddle 3.0 and the static Executor need asking
  FLAGS_enable_cinn_kernel_cache: 0  # kernels from disk may come from another build
  FLAGS_cudnn_deterministic: 1
  FLAGS_embedding_deterministic: 1
  NVIDIA_TF32_OVERRIDE: 0
  # Fill fresh memory, so that a kernel that reads what it never wrote fails the same way each time.
  # Every float type reads these bytes as NaN. Unless this is -1, the host's memory is filled too.
  FLAGS_alloc_fill_value: 255
