"""From text to tensors: templates, the token layout and batches."""
