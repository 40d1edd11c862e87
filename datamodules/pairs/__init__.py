"""The contrastive pairs of stage 1."""
