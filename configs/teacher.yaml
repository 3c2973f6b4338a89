# Stage 1, one bag per job:
#   fewdistill fit --config configs/teacher.yaml --out RUN --bag 0
# Its settings come from the recipe and the run's folder. Those under init_args take their place.
model:
  class_path: lightning_modules.Teacher
  # init_args:
  #   backbone: resnet18
  #   pretrained: true
