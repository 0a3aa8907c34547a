"""Training data: caching, sampling, augmentation and batching."""
