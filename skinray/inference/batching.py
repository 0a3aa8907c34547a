"""Running the forward pass over a dataset's encoded images."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from skinray.devices import copy_to_device, get_inference_batch_size
from skinray.images import decode_image
from skinray.inference.forward import forward_batch
from skinray.models import Model, ModelOutput, OodDetector


@dataclass(frozen=True)
class SplitOutputs:
    """One row per image, on the model's device. Heatmaps are omitted, because they are large."""

    model_output: ModelOutput
    probabilities: Tensor
    ood_scores: Tensor

    def select_rows(self, rows: Tensor) -> "SplitOutputs":
        """Return the outputs of the images at the indices `rows`."""
        return SplitOutputs(self.model_output.select_rows(rows), self.probabilities[rows], self.ood_scores[rows])


def decode_images(encoded_images: Sequence[bytes], size: int) -> Tensor:
    """Return `encoded_images` as uint8 pixels [images, `size`, `size`, 3], decoded on torch's number of threads."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        frames = list(pool.map(partial(decode_image, size=size), encoded_images))
    return torch.from_numpy(np.stack([frame.pixels for frame in frames]))


def iter_pixel_batches(chunks: Iterable[Sequence[bytes]], size: int, device: torch.device) -> Iterator[Tensor]:
    """Decode each of `chunks` of encoded images, and yield its pixels on `device` in batches of the inference size."""
    for chunk in chunks:
        yield from torch.split(copy_to_device(decode_images(chunk, size), device), get_inference_batch_size(device))


def forward_images(
    model: Model, ood_detector: OodDetector, chunks: Iterable[Sequence[bytes]], size: int
) -> SplitOutputs:
    """Return the outputs of `forward_batch` for all encoded images in `chunks`, decoded at `size`."""
    model_outputs = []
    probabilities = []
    ood_scores = []
    for pixels in iter_pixel_batches(chunks, size, model.device):
        outputs, model_output = forward_batch(model, ood_detector, pixels, auxiliary=True)
        model_outputs.append(model_output)
        probabilities.append(outputs.probabilities)
        ood_scores.append(outputs.ood_scores)
    return SplitOutputs(ModelOutput.concatenate(model_outputs), torch.cat(probabilities), torch.cat(ood_scores))
