"""The ablation study: the effect of each learning option."""
