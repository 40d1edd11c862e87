# Overlay for stage 1: without the task `sequence`.
model:
  init_args:
    skip: [sequence]
