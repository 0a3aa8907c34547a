import torch

from skinray.config import AugmentSettings
from skinray.training.data.augmentation import augment_batch, sample_augmentation_parameters


def test_augment_batch_flips_permute_pixels_in_eight_ways():
    pixels = torch.randint(256, (1, 5, 5, 3), dtype=torch.uint8).expand(200, 5, 5, 3)
    parameters = sample_augmentation_parameters(200, torch.Generator().manual_seed(0))
    views = augment_batch(pixels, parameters, AugmentSettings())
    assert len(views.unique(dim=0)) == 8
    assert torch.equal(views.flatten(1).sort().values, pixels.flatten(1).sort().values)
