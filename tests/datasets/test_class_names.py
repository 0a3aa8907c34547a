import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinray.datasets import Malignancy, infer_malignancy, match_classes, override_malignancy, resolve_malignancy
from skinray.errors import InputError

HAM = ["akiec", "bcc", "bkl", "df", "mel", "nv", "vasc"]
ISIC_2019 = ["AK", "BCC", "BKL", "DF", "MEL", "NV", "SCC", "VASC"]
PAD = ["ACK", "BCC", "MEL", "NEV", "SCC", "SEK"]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split("|")]


# The malignant names that count as each class of HAM10000, or as none.
MALIGNANT_NAMES = {
    "mel": split_names("""Melanoma in situ | Melanoma, NOS | Melanoma Invasive | Melanoma metastasis | melanoma. | MM |
        melanoma (less than 0.76 mm) | melanoma (0.76 to 1.5 mm) | lentigo maligna | LMM | nodular-melanoma-(nm) |
        superficial spreading melanoma ssm | Malignant melanocytic proliferations (Melanoma) | 1_melanoma | Melanomas |
        Melanoma in situ, associated with a nevus | Melanoma Invasive, Blue nevus-like | nevoid melanoma |
        Melanoma Invasive, Acral or Acral-lentiginous | nevus-associated melanoma | amelanotic melanoma"""),
    "bcc": split_names("""nodular BCC | basal-cell-carcinoma-superficial | solid cystic basal cell carcinoma | B.C.C. |
        BasalCellCarcinoma | Basal cell carcinoma, Sclerosing or morpheaform | sBCC | BCC 5 mm"""),
    "akiec": split_names("""Bowen's disease | Bowen’s | SCC in situ | Squamous cell carcinoma, NOS | keratoacanthoma |
        Squamous cell carcinoma in situ, Bowens disease | squamous-cell-carcinoma-keratoacanthoma"""),
    None: split_names("""non-melanoma skin cancer | MAL_OTH | SCCKA | Merkel cell carcinoma | kaposi sarcoma |
        mycosis-fungoides | leukemia-cutis | Porocarcinoma | Malignant glomus tumor | BCC or SCC | melanoma/BCC |
        Collision - At least one malignant proliferation | Atypical fibroxanthoma | malignant dermal"""),
}
BENIGN_NAMES = split_names("""melanocytic nevus | Naevi | mole | reed or spitz nevus | Nevus, NOS, Compound | 0_nv |
    Nevus, Atypical, Dysplastic, or Clark | melanosis | lentigo | Lentigo NOS | seborrhoeic keratosis | Seb. K |
    seborrheic-keratosis-irritated | Haemangioma | café-au-lait macule | non-neoplastic | non-malignant | BEN_OTH |
    Benign melanocytic proliferations | Flat melanotic pigmentations - not melanocytic nevus | pustular psoriasis |
    graft-vs-host-disease | epidermal-nevus | Benign soft tissue proliferations - Fibro-histiocytic""")
UNKNOWN_NAMES = split_names("""non-melanoma | nonmelanoma | not melanoma | no_melanoma | melanoma? | ?BCC | melanoma- |
    r/o melanoma | suspected melanoma | melanoma look-alike | melanoma-like | history of melanoma | pre-malignant |
    pseudolymphoma | melanoma -ve | nevus? | not benign | non-nevus | probably benign | nevus vs melanoma |
    nevus/melanoma | melanoma or nevus | nevus resembling melanoma | nevus with BCC | nevus or other | nevus- |
    benign_malignant | malignant/benign | severely dysplastic nevus | atypical Spitz nevus | Spitz nevus, atypical |
    atypical lentigo | lentigo malinga | precancerous melanosis | atypical vascular lesion | kein Naevus | nevus=0 |
    Melanocytic tumor of uncertain malignant potential | Indeterminate | AK | Actinic keratosis, Bowenoid |
    actinic cheilitis | miscellaneous | other | UNK | 0 | 1 | . | 色素痣""")


@pytest.mark.parametrize(
    ("name", "ham_class"), [(name, ham_class) for ham_class, names in MALIGNANT_NAMES.items() for name in names]
)
def test_malignant_subtype_counts_as_its_wider_class(name, ham_class):
    assert infer_malignancy(name) is Malignancy.MALIGNANT
    assert match_classes([name], HAM) == {name: ham_class}


@pytest.mark.parametrize("name", BENIGN_NAMES)
def test_infer_malignancy_recognises_benign_names(name):
    assert infer_malignancy(name) is Malignancy.BENIGN


@pytest.mark.parametrize("name", UNKNOWN_NAMES)
def test_infer_malignancy_leaves_negated_uncertain_and_mixed_names_unknown(name):
    assert infer_malignancy(name) is Malignancy.UNKNOWN
    assert match_classes([name], ["mel", "nv", "bcc", "benign", "malignant"]) == {name: None}


@given(
    st.sampled_from(BENIGN_NAMES),
    st.sampled_from([name for names in MALIGNANT_NAMES.values() for name in names] + ["AK", "unlisted", "not", "?"]),
    st.sampled_from([" ", ", ", "/", " or ", " and ", " with ", " + "]),
)
def test_infer_malignancy_finds_no_mixed_phrase_benign(benign_name, other_name, separator):
    assert infer_malignancy(f"{benign_name}{separator}{other_name}") is not Malignancy.BENIGN
    assert infer_malignancy(f"{other_name}{separator}{benign_name}") is not Malignancy.BENIGN


def test_infer_malignancy_agrees_with_fitzpatrick17k(shared_data):
    table = pd.read_csv(next((shared_data / "skincon").rglob("fitzpatrick17k*.csv")))
    partition = resolve_malignancy(sorted(set(table["label"])))
    malignant_labels = set(table.loc[table["three_partition_label"] == "malignant", "label"])
    assert partition.unknown == ["actinic keratosis"]
    assert set(partition.malignant) == malignant_labels - {"actinic keratosis"}


@pytest.mark.parametrize(
    ("dataset", "model", "expected"),
    [
        ([name.upper() for name in HAM], HAM[::-1], HAM),
        ([*ISIC_2019, "UNK"], HAM, ["akiec", "bcc", "bkl", "df", "mel", "nv", "akiec", "vasc", None]),
        (PAD, HAM, ["akiec", "bcc", "mel", "nv", "akiec", "bkl"]),
        (PAD, ISIC_2019, ["AK", "BCC", "MEL", "NV", "SCC", "BKL"]),
        (HAM, PAD, [None, "BCC", None, None, "MEL", "NEV", None]),
        (HAM, ["melanoma", "nevus"], [None, None, None, None, "melanoma", "nevus", None]),
        (["Basal_Cell-Carcinoma", "psoriasis"], HAM, ["bcc", None]),
        (["melanoma"], ["mel", "malignant melanoma"], [None]),
        (["non-melanoma", "braf-", "-1"], ["melanoma", "braf+", "braf", "1"], [None, None, None]),
        (["melanosis", "melanocytic nevus", "blue nevus", "epidermal nevus"], HAM, [None, "nv", "nv", None]),
        (["melanoma", "nevus", "benign"], ["melanoma in situ", "melanoma invasive", "blue nevus"], [None] * 3),
        (["lentigo maligna", "ssm"], ["melanoma", "melanoma in situ"], ["melanoma in situ", "melanoma"]),
        (["BCC, nodular", "BCC, superficial"], ["bcc", "nodular bcc"], ["nodular bcc", "bcc"]),
        (["SCC", "SCC in situ", "AK"], ["AKIEC", "SCCKA"], ["SCCKA", "AKIEC", "AKIEC"]),
        (
            ["mel", "nv", "psoriasis"],
            ["benign", "malignant", "non-neoplastic"],
            ["malignant", "benign", "non-neoplastic"],
        ),
    ],
)
def test_match_classes_widens_but_never_narrows(dataset, model, expected):
    assert match_classes(dataset, model) == dict(zip(dataset, expected, strict=True))


def test_resolve_malignancy_prefers_stored_lists_to_names():
    partition = resolve_malignancy(["nv", "bcc", "lentigo maligna", "df", "x"], malignant=["nv"], benign=["bcc"])
    assert partition.malignant == ["nv", "lentigo maligna"]
    assert partition.benign == ["bcc", "df"]
    assert partition.unknown == ["x"]


@pytest.mark.parametrize(
    ("malignant", "benign", "cause"),
    [([], ["mole", "wart"], "--benign 'wart' is none of the classes"), (["nv"], ["nevus"], "both --malignant and")],
)
def test_override_malignancy_refuses_invalid_options(malignant, benign, cause):
    with pytest.raises(InputError, match=cause):
        override_malignancy(resolve_malignancy(HAM), malignant, benign)
