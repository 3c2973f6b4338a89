# Stage 2, once the teachers are finished:
#   fewdistill fit --config configs/merger.yaml --out RUN --teachers 2
# Its settings come from the recipe and the run's folder. Those under init_args take their place.
model:
  class_path: lightning_modules.Merger
  # init_args:
  #   form: projection
