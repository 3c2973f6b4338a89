# A pretrained ResNet-18 that learns from bagged teachers and DINOv2, beside plain fine-tuning.
# Steps, learning rates, image size, augmentation and remixes follow the data: see fewdistill/settings/automatic.py.
teachers: 3
baseline: true
merger:
  steps: 10
meta_distiller:
  backbone: resnet18
  pretrained: true
  external: facebook/dinov2-small
  external_size: 168
  external_once: true
  pairs: same
  beta: 0.25
  gamma: 0
  soft_labels: 1
  embedding: 16
  weigh_sources: true
  meta_every: 8
  optimizer: adamw
  weight_decay: 0.01
