recipe: quick
seed: 0
teachers: 2
workers: 1
checkpoint_seconds: 0.0
baseline: false
report: false
reuse: ../finished
data:
  source: photos
  unlabelled: null
  per_class: null
  classes: null
  image_size: 16
  batch_size: 8
  val_share: 0.0
  test_share: 0.2
  min_crop: 0.7
  centre_crop: 0.75
  flip: true
  rotate: false
  colour_jitter: 0.1
  bit_depth: null
  skip_unreadable: false
teacher:
  backbone: small_resnet
  pretrained: false
  backbone_args:
    width: 2
  ensemble: bagging
  bag_size: 1.0
  tasks: null
  optimizer: adamw
  lr: 0.005
  lr_by_depth: null
  lr_for_norms: 1.0
  weight_decay: 0.01
  steps: 20
  epochs: null
merger:
  form: channel_weights
  lr: 0.01
  steps: 3
  epochs: null
meta_distiller:
  backbone: small_resnet
  pretrained: false
  backbone_args:
    width: 2
  start_from_teachers: false
  external: small_resnet
  external_size: student
  external_once: true
  external_pretrained: false
  external_map: own
  beta: 0.5
  gamma: 0.0
  soft_labels: 1.0
  temperature: 1.0
  embedding: 1.0
  remixes: 10
  weigh_sources: true
  retire_teachers: false
  eta: 1
  tc0: 1
  tc1: 1
  pairs:
  - - 1
    - 1
  pair_activation: softmax
  channel_ratio: 10.0
  hypergradient: cheap
  meta_every: 4
  meta_lr: 0.0001
  meta_weight_decay: 0.0001
  optimizer: adamw
  lr: 0.005
  lr_by_depth: null
  lr_for_norms: 1.0
  weight_decay: 0.01
  steps: 60
  epochs: null
  views: 0
  cache_gb: 8.0
trainer:
  precision: 32-true
  accelerator: cpu
wandb:
  project: null
  entity: null
  group: null
  artifacts: false
