"""The scorer behind batch jobs, HTTP, evaluation and `skinray.load`."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Self, cast

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from skinray import storage
from skinray.bundle import (
    BundleEditor,
    find_bundle,
    find_concept,
    load_bundle,
    read_prototype_image,
    select_execution_mode,
)
from skinray.devices import (
    WARMUP_CALLS,
    CudaGraphRunner,
    ExecutionMode,
    Tensors,
    configure_malloc,
    copy_to_device,
    get_inference_batch_size,
    select_device,
)
from skinray.errors import InputError
from skinray.images import Frame, ImageError, convert_to_frame, decode_image, read_image_file
from skinray.inference.batching import SplitOutputs, forward_images
from skinray.inference.forward import BatchOutputs, EvidenceOutputs, compute_evidence_outputs, forward_batch
from skinray.inference.prediction import Explanation, Prediction, PredictionList, classify_probabilities
from skinray.results import DriftAccumulator, Evidence, ImageSource, Result, make_error_result

ImageInput = str | os.PathLike[str] | bytes | PIL.Image.Image | NDArray[np.uint8]

_BATCHES_PER_READ = 4
_NON_FINITE_OUTPUT = "the model's output for this image is not a number"


class Scorer:
    """The model at `model_uri`, on `device` and in its fastest accepted execution mode.

    `device` defaults to a usable GPU, or else the CPU. The constructor changes no setting of the process.
    """

    def __init__(self, model_uri: storage.Uri, device: torch.device | str | None = None) -> None:
        self.uri = find_bundle(model_uri)
        self.device = torch.device(device) if device else select_device()
        self.batch_size = get_inference_batch_size(self.device)
        bundle = load_bundle(self.uri)
        self.manifest = bundle.manifest
        self.model = bundle.model.to(self.device)
        self.ood_detector = bundle.ood_detector.to(self.device)
        self.execution_mode = select_execution_mode(self.device, self.manifest.precisions)
        self.model.set_execution_mode(self.execution_mode)
        self._cuda_graph: CudaGraphRunner | None = None

    @classmethod
    def open(
        cls,
        model_uri: storage.Uri,
        threads: int | None = None,
        device: torch.device | str | None = None,
        require_gpu: bool = False,
    ) -> Self:
        """Configure malloc and torch's `threads` for a process that skinray owns, and return a scorer.

        With `require_gpu` and no `device`, a GPU that torch cannot use is an InputError.
        """
        configure_malloc()
        if threads:
            torch.set_num_threads(threads)
        return cls(model_uri, device or select_device(require_gpu))

    @property
    def engine(self) -> ExecutionMode:
        """The public name of `execution_mode`."""
        return self.execution_mode

    def predict(self, images: ImageInput | Iterable[ImageInput], *, all_heatmaps: bool = False) -> PredictionList:
        """Return one result for each of `images`: paths, URIs, bytes, PIL images or uint8 arrays.

        An image that cannot be decoded gets the status `error`. Only the top evidence has heatmaps, unless
        `all_heatmaps` is set.
        """
        is_single_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
        is_single_image = is_single_array or isinstance(images, str | os.PathLike | bytes | PIL.Image.Image)
        pending = iter(cast(Iterable[ImageInput], [images] if is_single_image else images))
        results = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while inputs := list(pool.map(self._read_input, islice(pending, _BATCHES_PER_READ * self.batch_size))):
                decoded = [item for item in inputs if not isinstance(item, Result)]
                frames = [frame for frame, _ in decoded]
                sources = [source for _, source in decoded]
                scored = iter(self.score_frames(frames, sources, all_heatmaps))
                results += [item if isinstance(item, Result) else next(scored) for item in inputs]
        return PredictionList(Prediction(**vars(result)) for result in results)

    @torch.inference_mode()
    def score_frames(
        self,
        frames: Sequence[Frame],
        sources: Sequence[ImageSource],
        all_heatmaps: bool = False,
        drift: DriftAccumulator | None = None,
    ) -> list[Result]:
        """Return the result of each of the decoded `frames`, read from `sources`, and add their features to `drift`."""
        explanations: list[Explanation | None] = []
        abstention_reasons: list[str | None] = []
        for start in range(0, len(frames), self.batch_size):
            pixels = np.stack([frame.pixels for frame in frames[start : start + self.batch_size]])
            outputs = self.forward_pixels(torch.from_numpy(pixels))
            has_heatmap = outputs.is_top_evidence | all_heatmaps
            explanations += self._explain_batch(outputs, has_heatmap, outputs.heatmaps[has_heatmap].tolist())
            abstention_reasons += self.ood_detector.get_abstention_reasons(outputs.ood_scores)
            if drift is not None:
                drift.update_features(outputs.pooled_features.numpy())
        rows = zip(frames, sources, explanations, abstention_reasons, strict=True)
        return [self._build_result(*row) for row in rows]

    @torch.inference_mode()
    def forward_pixels(self, pixels: Tensor) -> BatchOutputs:
        """Return, on the CPU, the outputs for at most `batch_size` uint8 images `pixels` [B, size, size, 3]."""
        image_count = len(pixels)
        pixels = copy_to_device(pixels, self.device)
        if self._cuda_graph is None:
            tensors = self._forward_tensors({"pixels": pixels})
        else:
            tensors = self._cuda_graph({"pixels": F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, self.batch_size - image_count))})
        return BatchOutputs(**{name: tensor[:image_count].cpu() for name, tensor in tensors.items()})

    def forward_images(self, chunks: Iterable[Sequence[bytes]]) -> SplitOutputs:
        """Return the outputs that metrics need, for all encoded images in `chunks`."""
        return forward_images(self.model, self.ood_detector, chunks, self.manifest.image_size)

    @torch.inference_mode()
    def capture_cuda_graph(self) -> None:
        """On a GPU, capture the forward pass as a CUDA graph. Each later batch is padded to `batch_size`."""
        if self.device.type != "cuda":
            return
        self._cuda_graph = CudaGraphRunner(self._forward_tensors)
        size = self.manifest.image_size
        for _ in range(WARMUP_CALLS + 1):
            self.forward_pixels(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=self.device))

    @torch.inference_mode()
    def intervene(self, result: Result | Mapping[str, float], corrections: Mapping[str, bool]) -> Explanation:
        """Return MICA's diagnosis with the concepts in `corrections` set to true or false, without running the encoder.

        `result` is a result of this model, or its concept values by name.
        """
        self.model.get_concept_weights()  # raises unless the model has a concept bottleneck
        if isinstance(result, Result):
            result = {item.name: item.value for item in result.evidence or []}
        values = {find_concept(self.manifest, name): value for name, value in result.items()}
        for name, is_present in corrections.items():
            if is_present not in (True, False):
                raise InputError(f"the correction of {name} must be true or false")
            values[find_concept(self.manifest, name)] = float(is_present)
        concepts = self.manifest.concepts
        if invalid := [name for name in concepts if not 0 <= values.get(name, math.nan) <= 1]:
            raise InputError(f"these concepts need a value from 0 to 1: {', '.join(invalid)}")
        batch = torch.tensor([[values[name] for name in concepts]], dtype=torch.float32, device=self.device)
        outputs = compute_evidence_outputs(self.model, batch)
        (explanation,) = self._explain_batch(outputs, torch.zeros_like(outputs.is_top_evidence), [])
        if explanation is None:
            raise InputError(_NON_FINITE_OUTPUT)
        return explanation

    @property
    def weights(self) -> dict[str, dict[str, float]]:
        """MICA's diagnosis layer, by class and concept."""
        rows = zip(self.manifest.classes, self.model.get_concept_weights().tolist(), strict=True)
        return {name: dict(zip(self.manifest.concepts, row, strict=True)) for name, row in rows}

    @property
    def biases(self) -> dict[str, float]:
        """MICA's bias by class. A class's logit is its bias plus the contributions to it."""
        return dict(zip(self.manifest.classes, self.model.get_class_biases().tolist(), strict=True))

    def edit_weight(self, concept: str, diagnosis: str, weight: float, *, out: storage.Uri) -> Self:
        """Save to `out`, and return, a MICA model in which `concept` has `weight` for the class `diagnosis`."""
        editor = BundleEditor(self.uri)
        editor.set_weight(concept, diagnosis, weight)
        return self._save_edited(editor, out)

    def set_prior(self, prior: Mapping[str, float], *, out: storage.Uri) -> Self:
        """Save to `out`, and return, a model whose probabilities are under `prior`: fractions or counts by class."""
        editor = BundleEditor(self.uri)
        editor.set_prior(prior)
        return self._save_edited(editor, out)

    def switch_off(self, *prototypes: str, out: storage.Uri) -> Self:
        """Save to `out`, and return, a CausalProto model without `prototypes`: evidence names or image ids."""
        editor = BundleEditor(self.uri)
        editor.remove_prototypes(prototypes)
        return self._save_edited(editor, out)

    def prototype_image(self, name: str) -> PIL.Image.Image:
        """Return the training image of the prototype whose evidence name is `name`."""
        if not self.manifest.prototypes or name not in self.model.evidence_names:
            raise InputError(f"the model has no prototype named {name}")
        data = read_prototype_image(self.uri, self.manifest, self.model.evidence_names.index(name))
        return PIL.Image.open(io.BytesIO(data))

    def _save_edited(self, editor: BundleEditor, output_uri: storage.Uri) -> Self:
        editor.save(output_uri)
        return type(self)(output_uri, self.device)

    def _read_input(self, image: ImageInput) -> tuple[Frame, ImageSource] | Result:
        """Return the decoded frame of `image` with its source, or an `error` result."""
        source = ImageSource("", "", None)
        try:
            if isinstance(image, PIL.Image.Image | np.ndarray):
                return convert_to_frame(image, self.manifest.image_size), source
            if isinstance(image, str | os.PathLike):
                info = storage.get_file_info(image)
                if info is None:
                    raise InputError(f"there is no file at {storage.normalize_uri(image)}")
                source = ImageSource(info.uri, info.version, None)
                file = read_image_file(info)
                data = file.data
                source = ImageSource(file.info.uri, file.info.version, file.sha256)
            elif isinstance(image, bytes | bytearray | memoryview):
                data = bytes(image)
                digest = hashlib.sha256(data).hexdigest()
                source = ImageSource("", digest, digest)
            else:
                raise InputError(f"predict takes paths, bytes, PIL images and arrays, not {type(image).__name__}")
            return decode_image(data, self.manifest.image_size), source
        except ImageError as error:
            return make_error_result(source, self.manifest.id, error)

    def _forward_tensors(self, inputs: Tensors) -> Tensors:
        """Return the fields of `BatchOutputs` by name, as a CUDA graph requires."""
        outputs, _ = forward_batch(self.model, self.ood_detector, inputs["pixels"])
        return vars(outputs)

    def _explain_batch(
        self, outputs: EvidenceOutputs, has_heatmap: Tensor, heatmaps: list[list[list[float]]]
    ) -> list[Explanation | None]:
        """Return each image's explanation, with one of `heatmaps` for each true entry of `has_heatmap` [B, E].

        An image whose probabilities are not finite gets None.
        """
        remaining_heatmaps = iter(heatmaps)
        format_explanation = self.model.build_explanation_formatter()
        suffix = " (Model trained on synthetic lesions.)" if self.manifest.synthetic else ""
        diagnoses = outputs.probabilities.argmax(1)
        columns = (diagnoses, outputs.probabilities, outputs.values, outputs.contributions, has_heatmap)
        explanations: list[Explanation | None] = []
        for diagnosis, probabilities, values, contributions, flags in zip(*map(Tensor.tolist, columns), strict=True):
            items = zip(self.model.evidence_names, values, contributions, flags, strict=True)
            evidence = [
                Evidence(name, value, contribution, next(remaining_heatmaps) if is_selected else None)
                for name, value, contribution, is_selected in items
            ]
            if math.isfinite(sum(probabilities)):
                classification = classify_probabilities(self.manifest, probabilities)
                text = format_explanation(diagnosis, values, contributions) + suffix
                explanations.append({**classification, "evidence": evidence, "explanation": text})
            else:
                explanations.append(None)
        return explanations

    def _build_result(
        self, frame: Frame, source: ImageSource, explanation: Explanation | None, abstention_reason: str | None
    ) -> Result:
        make_result = partial(
            Result, **source._asdict(), width=frame.width, height=frame.height, model_id=self.manifest.id
        )
        if explanation is None:
            return make_result(status="error", error=_NON_FINITE_OUTPUT)
        result = make_result(status="ok", **explanation)
        if abstention_reason is not None:
            # An abstention names no class and excludes none.
            result.status = "abstained"
            result.error = abstention_reason
            result.diagnosis = None
            result.confidence = None
            result.prediction_set = list(self.manifest.classes)
            result.explanation = f"No diagnosis: {abstention_reason}."
        return result
