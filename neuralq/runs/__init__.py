"""What a run leaves behind: checkpoints, TensorBoard events and figures."""
