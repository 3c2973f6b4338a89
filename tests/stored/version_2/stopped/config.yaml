recipe: default
seed: 0
teachers: 2
correct_labels: true
workers: null
checkpoint_seconds: 0.2
baseline: false
report: true
onnx: true
reuse: null
max_ms: null
max_mb: null
choice: []
automatic:
- baseline
- data.flip
- data.rotate
- data.test_share
- meta_distiller.lr
- teacher.backbone
- teacher.frozen_at
- teachers
data:
  source: FOLDER/photos
  unlabelled: FOLDER/pile
  per_class: null
  classes: null
  image_size: 32
  batch_size: 32
  val_share: 0.0
  test_share: 0.0
  min_crop: 1.0
  centre_crop: 1.0
  flip: true
  rotate: false
  colour_jitter: 0.1
  bit_depth: null
  skip_unreadable: false
  framing: whole
  warp: 0.3
  balance: true
  near_copies: true
  train_on_all: false
  rules_version: 2
  labels: null
  from_run: null
teacher:
  backbone:
  - FOLDER/networks/strong
  - FOLDER/networks/small
  pretrained: true
  backbone_args: null
  ensemble: bagging
  bag_size: 1.0
  tasks: null
  optimizer: adamw
  lr: 1.0e-05
  lr_by_depth: null
  lr_for_norms: 1.0
  weight_decay: 0.01
  steps: 5
  epochs: null
  frozen_at:
  - 32
  - 32
  first_takes_all: true
merger:
  form: projection
  lr: 0.001
  steps: 20
  epochs: null
meta_distiller:
  backbone: FOLDER/networks/small
  pretrained: true
  backbone_args: null
  start_from_teachers: false
  external: FOLDER/networks/strong
  external_size: 32
  external_once: true
  external_pretrained: true
  external_map: own
  beta: 0.0
  gamma: 0.0
  soft_labels: 1.0
  temperature: 4.0
  embedding: 16.0
  remixes: 40
  weigh_sources: true
  retire_teachers: false
  eta: 1
  tc0: 1
  tc1: 1
  pairs:
  - - 4
    - 4
  pair_activation: softmax
  channel_ratio: 10.0
  hypergradient: cheap
  meta_every: 8
  meta_lr: 0.0001
  meta_weight_decay: 0.0001
  optimizer: adamw
  lr: 0.003
  lr_by_depth:
  - 0.0
  - 0.0
  - 0.0
  - 1.0
  lr_for_norms: 3.0
  weight_decay: 0.01
  steps: 60
  epochs: null
  views: 1
  cache_gb: 8.0
  start_from_probe: true
  blocks: null
  judged_on: other_images
  weigh_images: false
  self_train: true
trainer:
  precision: 32-true
wandb:
  project: null
  entity: null
  group: null
  artifacts: false
