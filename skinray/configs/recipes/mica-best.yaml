# The most accurate MICA: a ConvNeXt-B, with flip test-time augmentation.
extends: mica
model:
  backbone: convnext_base.fb_in22k_ft_in1k
  mirrors: 4
augment:
  views: 3
