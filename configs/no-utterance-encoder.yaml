# Overlay for stage 1: a reply's embedding is the mean of its word embeddings.
model:
  init_args:
    encoder: {contextual: false}
