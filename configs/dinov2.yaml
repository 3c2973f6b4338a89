# A pretrained ResNet-18 that also learns from DINOv2, beside plain fine-tuning. For about 10 images per class.
recipe: quick
teachers: 3
baseline: true
data:
  image_size: 64
  min_crop: 0.5
teacher:
  backbone: resnet18
  pretrained: true
  lr: 0.001
  steps: 40
merger:
  steps: 10
meta_distiller:
  backbone: resnet18
  pretrained: true
  start_from_teachers: true
  external: facebook/dinov2-small
  external_size: 112
  external_once: true
  gamma: 0
  soft_labels: 1
  embedding: 1
  weigh_sources: true
  lr: 0.001
  steps: 500
