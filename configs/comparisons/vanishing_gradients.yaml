# A deep sigmoid network that fails to learn the digits, with each of four remedies alone, and with all.
#   fewdistill compare --config configs/comparisons/vanishing_gradients.yaml --out runs/gradients
meta_distiller: {lr: 0.002, steps: 400}
methods: [no_remedy, relu, batch_norm, residual, matched_init, all_remedies]
variants:
  no_remedy:
    method: scratch
    meta_distiller:
      backbone_args: &failing {width: 8, depth: 2, activation: sigmoid, batch_norm: false, residual: false, init: he}
  relu:
    method: scratch
    meta_distiller: {backbone_args: {<<: *failing, activation: relu}}
  batch_norm:
    method: scratch
    meta_distiller: {backbone_args: {<<: *failing, batch_norm: true}}
  residual:
    method: scratch
    meta_distiller: {backbone_args: {<<: *failing, residual: true}}
  matched_init:
    method: scratch
    meta_distiller: {backbone_args: {<<: *failing, init: matched}}
  all_remedies:
    method: scratch
    meta_distiller: {backbone_args: {width: 8, depth: 2}}
