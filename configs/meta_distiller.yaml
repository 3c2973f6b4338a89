# Stage 3, once the merger is finished:
#   fewdistill fit --config configs/meta_distiller.yaml --out RUN
# Its settings come from the recipe and the run's folder. Those under init_args take their place.
model:
  class_path: lightning_modules.MetaDistiller
  # init_args:
  #   beta: 0.5
  #   hypergradient: exact
