# The paper's setting at a scale that two cores manage. Every method shares it.
recipe: quick
per_class: 100
image_size: 64
teachers: 5
data:
  framing: centre
  min_crop: 0.5
  warp: 0
teacher:
  backbone: resnet18
  pretrained: true
  lr: 0.001
  steps: 310
merger:
  steps: 60
meta_distiller:
  backbone: resnet18
  external: resnet50
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0001
  steps: 930
  pairs: same
  beta: 4
  gamma: 4
  views: 16
  judged_on: same_images
trainer:
  check_val_every_n_epoch: 10000 # so that every network keeps its last weights
