# The paper's CUB-200 table at full scale; it needs a GPU.
#   fewdistill compare --config configs/comparisons/cub200.yaml --out runs/cub200
recipe: paper
data: {source: cub200, flip: true}
methods: [kd, l2tww, ensemble, ensemble_boosting, ensemble_external, forest, vote]
variants:
  ensemble:
    meta_distiller: {eta: 1, tc0: 3}
  ensemble_boosting:
    meta_distiller: {eta: 1, tc0: 3}
