"""The wheel, installed outside the checkout, runs the demo. The demo's pretrained models come from the model hub."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from sklearn.datasets import load_sample_images

import skinray
from skinray.datasets import draw_lesion
from tests.support.images import REFERENCE_IMAGE, encode_image, get_lossless_files

REPOSITORY_ROOT = Path(__file__).parents[1]
MODEL_NAMES = ["causalproto", "mica"]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """The output of `skinray demo`, run from a fresh installation of the package."""
    directory = tmp_path_factory.mktemp("installed")
    site_directory = directory / "site"
    pip_options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, REPOSITORY_ROOT], check=True)
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(site_directory)}, "text": True}
    module_path = subprocess.check_output([sys.executable, "-c", "import skinray; print(skinray.__file__)"], **options)
    assert module_path.startswith(str(site_directory))
    process = subprocess.run([site_directory / "bin/skinray", "demo"], capture_output=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    assert "synthetic" in process.stdout
    assert str(directory / "skinray-demo") in process.stdout
    return directory / "skinray-demo"


@pytest.mark.slow
def test_demo_trains_and_scores_with_both_models(demo_directory):
    results = skinray.read_results(demo_directory / "results")
    assert results.groupby("model_id").size().tolist() == [24, 24]
    assert (results["status"] == "ok").mean() > 0.9
    assert "error" not in set(results["status"])
    for name in MODEL_NAMES:
        assert json.loads((demo_directory / f"{name}-evaluation/metrics.json").read_text())["auc"] > 0.8
        assert json.loads((demo_directory / f"{name}-audit/audit.json").read_text())["deletion"]["beats_random"]
        assert (demo_directory / f"{name}-queue.html").read_text().count('<article class="case"') == 24


@pytest.mark.slow
def test_demo_concept_heatmap_peaks_inside_the_true_mask(demo_directory):
    lesions = [draw_lesion((2, index), 128) for index in range(100)]
    results = skinray.load(demo_directory / "mica").predict([lesion.image for lesion in lesions], all_heatmaps=True)
    is_peak_inside = []
    for lesion, result in zip(lesions, results, strict=True):
        for item in result.evidence:
            if item.name in lesion.concept_masks:
                saliency = np.array(Image.fromarray(np.float32(item.heatmap)).resize((128, 128), Image.BICUBIC))
                is_peak_inside.append(lesion.concept_masks[item.name].flat[saliency.argmax()])
    assert np.mean(is_peak_inside) >= 0.8


@pytest.mark.slow
def test_demo_accuracy_rises_when_all_concepts_are_corrected(demo_directory):
    curve = json.loads((demo_directory / "mica-evaluation/metrics.json").read_text())["correction_curve"]
    assert curve[-1]["accuracy"] > curve[0]["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_demo_model_predicts_the_same_for_every_encoding_of_an_image(demo_directory, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_file = encode_image(REFERENCE_IMAGE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    expected, *results = skinray.load(demo_directory / name).predict([*get_lossless_files().values(), rotated_file])
    for result in results:
        assert result.probabilities == pytest.approx(expected.probabilities, abs=0.02)
        assert (result.width, result.height) == REFERENCE_IMAGE.size


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_demo_model_abstains_on_out_of_distribution_images(demo_directory, name):
    form = Image.new("RGB", (300, 400), "white")
    ImageDraw.Draw(form).multiline_text((10, 10), "Name: ________  Date: ________  Signed: ____\n" * 25, "black")
    blank_images = [np.full((50, 80, 3), colour, np.uint8) for colour in (0, 255, (226, 186, 166))]
    results = skinray.load(demo_directory / name).predict([form, *load_sample_images().images, *blank_images])
    assert {(result.status, result.diagnosis, result.confidence) for result in results} == {("abstained", None, None)}
    assert ["blank" in result.explanation for result in results] == 3 * [False] + 3 * [True]


def test_cli_imports_no_heavy_library():
    script = "import sys, skinray.cli; print(*{'torch', 'ray', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_readme_layout_lists_every_top_level_module():
    layout_section = (REPOSITORY_ROOT / "README.md").read_text().partition("## Layout")[2]
    listed_names = re.findall(r"^  (\S+)", layout_section, re.MULTILINE)
    paths = [path for path in (REPOSITORY_ROOT / "skinray").iterdir() if not path.name.startswith("__")]
    assert sorted(listed_names) == sorted(path.name + "/" * path.is_dir() for path in paths)
