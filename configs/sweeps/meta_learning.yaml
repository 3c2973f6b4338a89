# The paper's settings, for the quick and paper recipes.
# Trials share the teachers, the merger and the cache of the run that FEWDISTILL_RUN names.
# That run needs validation images. gamma and tc1 act only if it has an external network.
name: fewdistill-meta-learning
method: bayes
metric:
  name: student/val_accuracy
  goal: maximize
parameters:
  meta_distiller.beta: {distribution: log_uniform_values, min: 0.1, max: 8}
  meta_distiller.gamma: {distribution: log_uniform_values, min: 0.1, max: 8}
  meta_distiller.eta: {values: [1, 2]}
  meta_distiller.tc0: {values: [1, 2, 3]}
  meta_distiller.tc1: {values: [1, 2]}
  # Wide enough for AdamW and SGD; narrow it to your optimiser.
  meta_distiller.lr: {distribution: log_uniform_values, min: 0.0005, max: 0.1}
  meta_distiller.meta_lr: {distribution: log_uniform_values, min: 0.00001, max: 0.01}
command:
  - fewdistill
  - fit
  - --config
  - configs/meta_distiller.yaml
  - --config
  - ${args_json_file}
  - --out
  - ${envvar:FEWDISTILL_RUN}
