"""A stock PyTorch `DataLoader` loop, or a hand-tuned one: bfloat16, channels-last and a tuned allocator."""

import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch
from PIL import Image
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

from skinray import devices

BATCH_SIZE = 32


class ImageFileDataset(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, archive: str, image_size: int) -> None:
        self.paths = sorted(map(str, Path(archive).iterdir()))
        self.transform = transforms.Compose(
            [
                transforms.Resize((image_size, image_size)),
                transforms.ToTensor(),
                transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def main(archive: str, output_path: str, backbone: str, image_size: str, variant: str = "stock") -> None:
    device = devices.select_device()
    tensor_options: dict[str, Any] = {}
    batch_size = BATCH_SIZE
    if variant == "tuned":
        devices.configure_malloc()
        fastest_mode = devices.list_execution_modes(device)[0]
        tensor_options = {"dtype": fastest_mode.precision, "memory_format": torch.channels_last}
        batch_size = devices.get_inference_batch_size(device)
    model = timm.create_model(backbone, pretrained=True).eval().to(device, **tensor_options)
    dataset = ImageFileDataset(archive, int(image_size))
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=os.cpu_count() or 1, pin_memory=device.type == "cuda"
    )
    with torch.inference_mode():
        labels = [model(batch.to(device, non_blocking=True, **tensor_options)).argmax(1) for batch in loader]
    pd.DataFrame({"path": dataset.paths, "label": torch.cat(labels).cpu()}).to_parquet(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
