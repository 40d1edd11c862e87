"""Networks that are trained from scratch, and their vocabulary."""
