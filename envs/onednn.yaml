# The fusions of Paddle Inference's default CPU Predictor in 3.3.1, in order, repeats included.
compiler: passes
passes:
  - depthwise_conv_onednn_pass
  - squeeze_transpose_onednn_fuse_pass
  - conv2d_bn_onednn_fuse_pass
  - conv2d_bias_bn_onednn_fuse_pass
  - conv2d_bias_fuse_pass
  - conv2d_transpose_bn_fuse_pass
  - conv2d_transpose_bias_bn_fuse_pass
  - conv2d_transpose_bias_fuse_pass
  - conv3d_bias_fuse_pass
  - conv_elementwise_add_onednn_fuse_pass
  - conv_activation_onednn_fuse_pass
  - conv_concat_activation_onednn_fuse_pass
  - matmul_scale_fuse_pass
  - scale_matmul_fuse_pass
  - reshape_transpose_matmul_fuse_pass
  - matmul_transpose_reshape_fuse_pass
  - matmul_add_act_fuse_pass
  - matmul_reshape_add_fuse_pass
  - fc_onednn_enable_pass
  - matmul_elementwise_add_fuse_pass
  - matmul_activation_fuse_pass
  - matmul_add_act_fuse_pass
  - fc_onednn_enable_pass
  - fc_activation_fuse_pass
  - self_attention_fuse_pass
  - batch_norm_act_fuse_pass
  - softplus_activation_fuse_pass
  - shuffle_channel_detect_pass
  - elementwise_act_onednn_fuse_pass
  - operator_scale_onednn_fuse_pass
  - operator_unsqueeze_onednn_fuse_pass
  - operator_reshape_onednn_fuse_pass
  - onednn_placement_pass
# With it, a program that has a backward half raises or segfaults in its first step.
skip_in_training: [onednn_placement_pass]
