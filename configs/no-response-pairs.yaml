# Overlay for stage 1: without the task `response`.
model:
  init_args:
    skip: [response]
