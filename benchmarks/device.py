"""Check and time this machine's device, a GPU if it has one, without Ray.

    python -m benchmarks.device --model MODEL [--backbone resnet50.a1_in1k] [--seconds 10] [--count 5000]

It times full fine-tuning of the backbone against a stock loop, and compares MODEL's probabilities with those of the CPU
in float32. Then it times `skinray score` against the `DataLoader` baselines and its upper bounds, on synthetic lesions.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.commands import create_parser
from benchmarks.score import compare_throughput
from benchmarks.throughput_limits import measure_throughput
from skinray import devices
from skinray.batch.job import MAX_FILES_IN_PROCESS
from skinray.bundle import compare_probabilities
from skinray.config import load_recipe
from skinray.datasets import draw_lesion
from skinray.inference import Scorer, decode_images
from skinray.models import LabelSpace, Targets, build_model
from skinray.training import DistributedContext
from skinray.training.data.feature_store import InMemoryFeatureStore
from skinray.training.data.loader import Batch, BatchLoader, OnlineAugmentation
from skinray.training.step import TrainStep

DEVICE = devices.select_device()
RECIPE_BATCH_SIZE = 32

StepFn = Callable[[], object]


def build_stock_step(backbone: str, pixels: torch.Tensor, labels: torch.Tensor) -> StepFn:
    """Return one step of a stock float32 training loop on the batch `pixels`."""
    model = timm.create_model(backbone, num_classes=2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = pixels.permute(0, 3, 1, 2).contiguous() / 255

    def run_step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(batch.to(DEVICE)), labels).backward()
        optimizer.step()

    return run_step


def build_skinray_steps(backbone: str, pixels: torch.Tensor, labels: torch.Tensor) -> tuple[StepFn, StepFn]:
    """Return skinray's training step on the batch `pixels`: with data loading and augmentation, and without."""
    overrides = {"model.backbone": backbone, "model.tuned_stages": 4, "train.batch_size": len(labels)}
    recipe = load_recipe("blackbox-best", overrides)
    distributed = DistributedContext(DEVICE)
    model = build_model(recipe.model, LabelSpace(["a", "b"], ["a", "b"], [1, 1], []), pretrained=True).to(DEVICE)
    model.set_execution_mode(devices.list_execution_modes(DEVICE)[0])
    loader = BatchLoader(
        InMemoryFeatureStore({"state": pixels[None].to(DEVICE)}),
        Targets(labels, labels.new_empty(len(labels), 0)),
        distributed,
        OnlineAugmentation(recipe.augment, lambda views: model.backbone.forward_frozen_stages(views, spatial=False)),
    )
    train_step = TrainStep(model, recipe.train, torch.zeros((), device=DEVICE), distributed)
    generator = torch.Generator()

    def load_batch() -> Batch:
        (batch,) = loader.iter_batches(recipe.train, generator, progress=1.0)
        return batch

    fixed_batch = load_batch()
    return lambda: train_step(load_batch(), progress=0.5), lambda: train_step(fixed_batch, progress=0.5)


def compare_training_throughput(backbone: str, files: list[bytes], seconds: float) -> None:
    """Print the throughput of fine-tuning `backbone` with `files` as one batch."""
    pixels = decode_images(files, 224)
    labels = torch.arange(len(files), device=DEVICE) % 2
    stock_throughput = measure_throughput(build_stock_step(backbone, pixels, labels), len(files), seconds)
    devices.configure_malloc()
    throughput, step_throughput = (
        measure_throughput(step, len(files), seconds) for step in build_skinray_steps(backbone, pixels, labels)
    )
    print(f"Fine-tuning {backbone} in batches of {len(files)}: {throughput:.1f} images/s")
    print(f"{throughput / stock_throughput:.2f}× a stock float32 loop's {stock_throughput:.1f}")
    print(f"{throughput / step_throughput:.0%} of the {step_throughput:.1f} without data loading", flush=True)


def check_parity(model: str, files: list[bytes]) -> bool:
    """Return whether the probabilities of `model` for `files` on this device match those on the CPU in float32."""

    def predict_probabilities(scorer: Scorer) -> torch.Tensor:
        rows = [list((result.probabilities or {}).values()) for result in scorer.predict(files)]
        return torch.tensor(rows, dtype=torch.float64)

    scorer = Scorer(model)
    scorer.capture_cuda_graph()
    reference_scorer = Scorer(model, "cpu")
    reference_scorer.model.set_execution_mode(devices.ExecutionMode())
    parity_check = compare_probabilities(predict_probabilities(reference_scorer), predict_probabilities(scorer))
    print(f"{scorer.execution_mode} against the CPU in float32: {parity_check}", flush=True)
    return parity_check.accepted


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--backbone", default="resnet50.a1_in1k")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--count", type=int, default=5000, help=f"files to score; over {MAX_FILES_IN_PROCESS} need Ray")
    options = parser.parse_args()
    print(f"{devices.describe_device(DEVICE)}, {torch.get_num_threads()} CPU threads")
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(2 * devices.get_inference_batch_size(DEVICE)):
            Image.fromarray(draw_lesion(seed).image).resize((600, 450)).save(f"{directory}/{seed}.jpg", quality=97)
        files = [path.read_bytes() for path in Path(directory).iterdir()]
        # This runs first, because the stock loop must be timed before `configure_malloc` affects the process.
        compare_training_throughput(options.backbone, files, options.seconds)
        if DEVICE.type == "cuda":
            compare_training_throughput(options.backbone, files[:RECIPE_BATCH_SIZE], options.seconds)
        has_parity = check_parity(options.model, files)
        compare_throughput(Path(directory), [options.model], options.count, ["dataloader", "hand-tuned", "limits"])
    sys.exit(0 if has_parity else 1)


if __name__ == "__main__":
    main()
