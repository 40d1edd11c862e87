# Overlay for stage 1: without the task `user`.
model:
  init_args:
    skip: [user]
