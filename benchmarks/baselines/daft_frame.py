"""Batch inference in Daft: download, decode and resize as expressions, and a class that holds the model."""

import sys

import daft
import numpy as np
import timm
import torch
from daft.functions import decode_image, download, resize
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

from benchmarks.baselines.data_loader import BATCH_SIZE
from skinray.devices import select_device


@daft.cls
class Classifier:
    def __init__(self, backbone: str) -> None:
        self.device = select_device()
        self.model = timm.create_model(backbone, pretrained=True).eval().to(self.device)

    @daft.method.batch(return_dtype=daft.DataType.int64(), batch_size=BATCH_SIZE)
    def predict_labels(self, images: daft.Series) -> np.ndarray:
        pixels = torch.from_numpy(np.stack(images.to_pylist())).to(self.device).permute(0, 3, 1, 2).contiguous() / 255
        with torch.inference_mode():
            logits = self.model(normalize(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        return logits.argmax(1).cpu().numpy()


def main(archive: str, output_path: str, backbone: str, image_size: str) -> None:
    files = daft.from_glob_path(f"{archive}/*")
    images = resize(decode_image(download(files["path"]), mode="RGB"), int(image_size), int(image_size))
    files.select("path", Classifier(backbone).predict_labels(images).alias("label")).write_parquet(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
