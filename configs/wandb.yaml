# Overlay: also log scalars, sample replies and figures to Weights & Biases. WANDB_MODE=offline keeps them local.
trainer:
  logger:
    - class_path: lightning.pytorch.loggers.CSVLogger  # first, so that each run gets its own directory
      init_args: {save_dir: runs}
    - class_path: lightning.pytorch.loggers.WandbLogger
      init_args: {project: inrole, save_dir: runs}
