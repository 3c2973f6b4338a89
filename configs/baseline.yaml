# The same student on the labels alone, once the student is finished:
#   fewdistill fit --config configs/baseline.yaml --out RUN
# Its settings follow the student's.
as_baseline: true
model:
  class_path: lightning_modules.MetaDistiller
