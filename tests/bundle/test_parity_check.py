import shutil

import pytest
import torch

import skinray
from skinray.bundle import check_execution_modes, compare_probabilities, load_bundle, read_manifest
from skinray.bundle.manifest import write_manifest
from skinray.devices import CPU, ExecutionMode, list_execution_modes

*FASTER_MODES, REFERENCE_MODE = list_execution_modes(CPU)


def test_compare_probabilities_accepts_a_changed_diagnosis_only_in_a_near_tie():
    reference = torch.tensor([[0.9, 0.1]] * 98 + [[0.51, 0.49], [0.6, 0.4]])

    def compare_with_flipped_row(row):
        return compare_probabilities(reference, reference.index_copy(0, torch.tensor([row]), reference[[row]].flip(1)))

    assert compare_with_flipped_row(98).accepted
    assert not compare_with_flipped_row(99).accepted
    assert not compare_probabilities(reference, reference + torch.tensor([0.02, -0.02])).accepted
    assert not compare_probabilities(reference, reference * torch.nan).accepted


def test_manifest_has_a_parity_check_of_every_faster_mode(causalproto_model):
    assert ExecutionMode() == REFERENCE_MODE
    assert set(read_manifest(causalproto_model).precisions) >= set(map(str, FASTER_MODES))


@pytest.mark.parametrize("accepted_mode", [*FASTER_MODES, REFERENCE_MODE], ids=str)
def test_scorer_uses_only_an_accepted_mode(causalproto_model, accepted_mode, tmp_path):
    manifest = read_manifest(causalproto_model)
    for name, check in manifest.precisions.items():
        check.accepted = name == str(accepted_mode)
    write_manifest(shutil.copytree(causalproto_model, tmp_path, dirs_exist_ok=True), manifest)
    scorer = skinray.load(tmp_path, "cpu")
    assert scorer.engine == scorer.model.backbone.execution_mode == accepted_mode


def test_check_execution_modes_rejects_a_mode_that_changes_probabilities(causalproto_model):
    model = load_bundle(causalproto_model).model
    checks = check_execution_modes(
        model, lambda: torch.tensor([[0.6, 0.4]]) + 0.02 * model.backbone.execution_mode.fused
    )
    assert {name: check.accepted for name, check in checks.items()} == {name: "fused" not in name for name in checks}
    assert model.backbone.execution_mode == REFERENCE_MODE
