# Overlay for `inrole test`: also report scores by history length.
trainer:
  callbacks+:
    - class_path: inrole.callbacks.HistoryLength
      init_args:
        lengths: [0, 1, 2, 5, 10, 20]
