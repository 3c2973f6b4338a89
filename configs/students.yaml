# The default recipe's candidates, all under the Apache 2.0 licence. benchmarks/students.py writes this file.
# ms: one image on one thread of onnxruntime, on one machine. mb: the ONNX file with ten classes.
# accuracy: of a linear classifier on the frozen network, held out, as a mean over five public sets.
# int8: the costs are those of `export --int8`, and the accuracy is float's less the point that it may lose.
default_budget: {name: resnet18.a1_in1k, size: 112, blocks: null, ms: 12.8, mb: 44.7}
candidates:
- {name: mobilenetv4_conv_small.e2400_r224_in1k, size: 128, blocks: null, ms: 1.7, mb: 10.0, accuracy: 76.9}
- {name: mobilenetv4_conv_small.e2400_r224_in1k, size: 224, blocks: null, ms: 4.8, mb: 10.0, accuracy: 81.7}
- {name: mobilenetv3_large_100.ra_in1k, size: 160, blocks: null, ms: 4.1, mb: 16.8, accuracy: 81.8}
- {name: mobilenetv3_large_100.ra_in1k, size: 224, blocks: null, ms: 6.5, mb: 16.8, accuracy: 84.1}
- {name: tf_efficientnet_b0.ns_jft_in1k, size: 128, blocks: null, ms: 6.0, mb: 16.0, accuracy: 83.0}
- {name: tf_efficientnet_b0.ns_jft_in1k, size: 160, blocks: null, ms: 8.4, mb: 16.0, accuracy: 86.0}
- {name: tf_efficientnet_b0.ns_jft_in1k, size: 192, blocks: null, ms: 11.8, mb: 16.0, accuracy: 87.5}
- {name: vit_small_patch14_dinov2.lvd142m, size: 112, blocks: 9, ms: 27.8, mb: 65.0, accuracy: 74.4}
- {name: vit_small_patch14_dinov2.lvd142m, size: 112, blocks: null, ms: 37.2, mb: 86.2, accuracy: 87.5}
- {name: vit_small_patch14_dinov2.lvd142m, size: 168, blocks: null, ms: 83.8, mb: 86.4, accuracy: 91.4}
- {name: vit_small_patch14_dinov2.lvd142m, size: 224, blocks: null, ms: 148.0, mb: 86.5, accuracy: 92.5}
- {name: vit_small_patch14_dinov2.lvd142m, size: 112, blocks: null, ms: 14.3, mb: 22.7, accuracy: 86.5, int8: true}
- {name: vit_small_patch14_dinov2.lvd142m, size: 168, blocks: null, ms: 42.9, mb: 22.9, accuracy: 90.4, int8: true}
- {name: vit_small_patch14_dinov2.lvd142m, size: 224, blocks: null, ms: 83.9, mb: 23.0, accuracy: 91.5, int8: true}
