# Overlay: one process per GPU. For several machines, add --trainer.num_nodes N.
trainer:
  strategy: ddp
  devices: auto
