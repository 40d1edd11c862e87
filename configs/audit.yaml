# Overlay for `inrole test`: also audit the persona's order, on 100 dialogues.
trainer:
  callbacks+:
    - class_path: inrole.callbacks.OrderAudit
      init_args:
        settings: {max_dialogues: 100}
