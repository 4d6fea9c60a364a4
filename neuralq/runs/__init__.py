"""What a run leaves behind: checkpoints, TensorBoard events, figures and exports."""
