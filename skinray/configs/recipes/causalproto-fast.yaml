# For throughput: ConvNeXt-T is fine-tuned on small images, where it needs a third of the FLOPs.
extends: causalproto-best
model:
  image_size: 128
  mirrors: 1
  fine_heatmaps: true
train:
  epochs: 4
