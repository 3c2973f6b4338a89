# A first look: small built-in networks, no download, about a minute on two cores.
teachers: 3
workers: 1
data:
  image_size: 32
teacher:
  lr: 0.005
  steps: 300
merger:
  steps: 30
meta_distiller:
  external_size: student
  pairs: same
  beta: 0.5
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.01
  steps: 600
