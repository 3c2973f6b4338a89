# The most accurate student within a budget. It starts from its probe, and learns from DINOv2 and from a head
# on each frozen network. The student, its size, steps, rates and remixes follow the data: see fewdistill/planning.
teachers: 2
correct_labels: true
teacher:
  pretrained: true
  first_takes_all: true
  lr: 0.00001
  steps: 5
merger:
  form: projection
  lr: 0.001
  steps: 20
meta_distiller:
  pretrained: true
  start_from_probe: true
  external: facebook/dinov2-small
  external_size: 168
  external_once: true
  external_int8: true
  views: 1
  pairs: [[4, 4]]
  beta: 0
  gamma: 0
  soft_labels: 1
  temperature: 4
  embedding: 16
  weigh_sources: true
  meta_every: 8
  optimizer: adamw
  lr_by_depth: [0, 0, 0, 1]
  lr_for_norms: 3
  weight_decay: 0.01
