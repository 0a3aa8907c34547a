"""The CUDA paths, compared with eager execution and with the CPU. Without a GPU they are skipped."""

from dataclasses import replace

import pytest
import torch

import skinray
from skinray.devices import CudaGraphRunner, ExecutionMode, cuda_graph, describe_device, select_device
from skinray.training import DistributedContext, Trainer, export_bundle
from skinray.training.regularization import ManifoldMixupClassifier
from tests.support.recipes import InterruptCallback, build_tiny_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

OVERRIDES_BY_RECIPE = {
    "causalproto": {},
    "mica": {},
    "blackbox": {"model__tuned_stages": 4},
    "causalproto-best": {"fine_tuning__mixup": 0.4, "fine_tuning__stochastic_depth": 0.25},
}


@pytest.fixture
def build_gpu_trainer(lesions, text_encoder, tmp_path_factory):
    def build(name, **overrides):
        recipe = build_tiny_recipe(name, text_encoder, **OVERRIDES_BY_RECIPE[name] | overrides)
        distributed = DistributedContext(select_device(require_gpu=True))
        return Trainer(recipe, lesions, distributed, str(tmp_path_factory.mktemp("cache")))

    return build


def get_total_losses(result):
    return [epoch.total_loss for epoch in result.history]


def test_describe_device_names_the_selected_gpu():
    assert describe_device(select_device(require_gpu=True)) == f"cuda ({torch.cuda.get_device_name()})"


@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_cuda_graph_steps_give_the_losses_of_eager_steps(name, build_gpu_trainer, monkeypatch):
    replays = []
    replay_graph = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph)))
    graph_losses = get_total_losses(build_gpu_trainer(name).fit())
    assert replays
    monkeypatch.setattr(cuda_graph, "_has_free_memory", lambda: False)
    assert graph_losses == pytest.approx(get_total_losses(build_gpu_trainer(name).fit()), rel=0.01)


@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_fit_resumes_to_the_losses_of_an_uninterrupted_run(name, build_gpu_trainer, tmp_path):
    trainer = replace(build_gpu_trainer(name), checkpoint_uri=str(tmp_path))
    with pytest.raises(InterruptedError):
        replace(trainer, callbacks=[InterruptCallback()]).fit()
    resumed_losses = get_total_losses(trainer.fit())
    assert resumed_losses == pytest.approx(get_total_losses(build_gpu_trainer(name).fit()), rel=0.01)


def test_fit_uses_float16_on_a_gpu_without_bfloat16(build_gpu_trainer, monkeypatch):
    expected_losses = get_total_losses(build_gpu_trainer("blackbox", precision="float32").fit())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    result = build_gpu_trainer("blackbox").fit()
    assert result.model.backbone.execution_mode == ExecutionMode(torch.float16)
    assert get_total_losses(result) == pytest.approx(expected_losses, rel=0.1)


def test_manifold_mixup_samples_a_new_weight_in_each_replay(build_gpu_trainer):
    model = build_gpu_trainer("causalproto").build_model()
    classifier = ManifoldMixupClassifier(model.backbone, model.label_space, alpha=0.4).cuda().train()
    runner = CudaGraphRunner(lambda activations: classifier(activations).to_dict())
    activations = {"features": torch.rand(2, 1, model.backbone.feature_dim).cuda()}
    with torch.no_grad():
        assert len({runner(activations)["mixing_weights"][0].item() for _ in range(8)}) == 8


@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_scorer_gives_the_cpu_results_for_full_and_partial_batches(
    name, build_gpu_trainer, lesions, lesion_files, tmp_path
):
    trainer = build_gpu_trainer(name, precision="float32")
    export_bundle(trainer.fit().model, trainer.recipe, lesions, [], tmp_path)
    scorer = skinray.load(tmp_path)
    files = sorted(lesion_files.rglob("*.jpg"))
    assert scorer.device.type == "cuda"
    assert len(files) > scorer.batch_size
    scorer.capture_cuda_graph()
    for actual, expected in zip(scorer.predict(files), skinray.load(tmp_path, "cpu").predict(files), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.02)
