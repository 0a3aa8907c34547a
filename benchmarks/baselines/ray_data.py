"""Batch inference as Ray Data's guide recommends: `read_images`, a transform per row, and actors with the model."""

import sys
from unittest.mock import patch

import numpy as np
import ray.data
import timm
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

from skinray.cluster import connect_to_cluster, plan_workers
from skinray.devices import MALLOC_ENVIRONMENT

BATCH_SIZE = 32


class Classifier:
    def __init__(self, backbone: str) -> None:
        self.model = timm.create_model(backbone, pretrained=True).eval()
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model.to(self.device)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with torch.inference_mode():
            logits = self.model(torch.as_tensor(batch["image"], device=self.device))
        return {"path": batch["path"], "label": logits.argmax(1).cpu().numpy()}


def main(archive: str, output_path: str, backbone: str, image_size: str) -> None:
    transform = transforms.Compose(
        [
            transforms.ToTensor(),
            transforms.Resize((int(image_size), int(image_size))),
            transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
        ]
    )
    # The same cluster as skinray's, without its allocator settings, and with one actor per core.
    with patch.dict(MALLOC_ENVIRONMENT, clear=True), connect_to_cluster():
        plan = plan_workers(None)
        images = ray.data.read_images(archive, mode="RGB", include_paths=True)
        images.map(lambda row: {"path": row["path"], "image": transform(row["image"]).numpy()}).map_batches(
            Classifier,
            fn_constructor_args=(backbone,),
            batch_size=BATCH_SIZE,
            compute=ray.data.ActorPoolStrategy(size=plan.count),
            num_cpus=plan.cpus,
            num_gpus=plan.gpus,
        ).write_parquet(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
