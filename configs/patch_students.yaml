# Students whose head reads patches, the best first. `benchmarks/inspection.py --costs` writes their costs.
# size: the side of a square with the input's area. ms and mb are as in students.yaml.
candidates:
- {name: vit_small_patch14_dinov2.lvd142m, size: 336, blocks: null, ms: 293.3, mb: 69.7}
- {name: tf_efficientnet_b0.ns_jft_in1k, size: 416, blocks: null, ms: 42.6, mb: 5.0}
- {name: mobilenetv3_large_100.ra_in1k, size: 384, blocks: null, ms: 17.6, mb: 4.7}
- {name: mobilenetv3_large_100.ra_in1k, size: 256, blocks: null, ms: 8.4, mb: 4.3}
