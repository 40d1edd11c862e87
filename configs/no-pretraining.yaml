# Overlay for mcp, instead of init_from: the paper's encoders without stage 1.
model:
  init_args:
    encoder: {backbone: google-bert/bert-base-uncased, max_tokens: 128, history_layers: 6, habits: 0}
