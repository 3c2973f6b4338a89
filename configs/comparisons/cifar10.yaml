# The paper's curve over labelled images per class; it needs a GPU. The image size is our choice.
#   fewdistill compare --config configs/comparisons/cifar10.yaml --out runs/cifar10
recipe: paper
data: {source: cifar10, flip: true}
image_size: 64
per_class: [100, 200, 400, 700, 1000]
methods: [scratch, attention, l2tww, ensemble_external]
