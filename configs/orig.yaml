# Overlay: ORIG, with a KL term between the given persona order and one shuffle.
model:
  init_args:
    persona_order: given
    losses:
      nll: ReplyNLL
      kl:
        class_path: ConsistencyKL
        init_args: {weight: 10.0, divergence: symmetric}
