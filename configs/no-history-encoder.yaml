# Overlay for stage 1: a profile is the mean of the reply embeddings.
model:
  init_args:
    encoder: {history_layers: 0}
