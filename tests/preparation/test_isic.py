import pytest

from skinray.errors import InputError
from tests.support.sources import make_jpeg_files, prepare_in_process, read_samples, write_files

IDS = [f"ISIC_000000{number}" for number in range(1, 5)]
MILK10K_CLASSES = "AKIEC,BCC,BEN_OTH,BKL,DF,INF,MAL_OTH,MEL,NV,SCCKA,VASC"


@pytest.fixture
def directory(tmp_path):
    """A source directory with an image for each of `IDS`."""
    return write_files(tmp_path / "source", make_jpeg_files(*(f"input/{image_id}.jpg" for image_id in IDS)))


def format_table(header: str, *rows: str) -> str:
    """Return a CSV in which each of `rows` is preceded by the next of `IDS`."""
    return "\n".join([header, *map(",".join, zip(IDS, rows, strict=False))]).strip()


def encode_milk10k_class(name: str) -> str:
    return ",".join(str(float(column == name)) for column in MILK10K_CLASSES.split(","))


def make_2018_files(part: str, number: int) -> dict:
    stem = f"ISIC2018_Task3_{part}"
    table = f"image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\r\nISIC_000000{number},0.0,0.0,0.0,1.0,0.0,0.0,0.0\r\n"
    return {f"{stem}_GroundTruth/{stem}_GroundTruth.csv": table} | make_jpeg_files(
        f"{stem}_Input/ISIC_000000{number}.jpg"
    )


def test_isic_2018_file_names_give_the_split(tmp_path):
    rows, _ = read_samples(write_files(tmp_path, make_2018_files("Test", 1)), "isic")
    assert rows[["label", "_split"]].values.tolist() == [["AKIEC", "test"]]
    rows, source = read_samples(
        write_files(tmp_path, make_2018_files("Training", 2) | make_2018_files("Validation", 3)), "isic"
    )
    assert rows["_split"].tolist() == ["test", "train", "val"]
    assert source.has_official_split
    assert "LesionGroupings" in source.notes[0]


def test_isic_2019_joins_metadata(tmp_path):
    table = "image,MEL,NV,AK,UNK\nISIC_0000001_downsampled,1.0,0.0,0.0,0.0\nISIC_0000002,0.0,0.0,1.0,0.0\n"
    metadata = "image,lesion_id\nISIC_0000001_downsampled,\nISIC_0000002,BCN_1\n"
    write_files(tmp_path, {"ISIC_2019_Training_GroundTruth.csv": table, "ISIC_2019_Training_Metadata.csv": metadata})
    rows, _ = read_samples(
        write_files(tmp_path, make_jpeg_files("in/ISIC_0000001_downsampled.jpg", "in/ISIC_0000002.jpg")), "isic"
    )
    assert rows[["label", "public_id"]].values.tolist() == [["MEL", "ISIC_0000001"], ["AK", "ISIC_0000002"]]
    assert rows["_lesion"].dropna().tolist() == ["BCN_1"]
    assert rows["_split"].isna().all()
    with pytest.raises(InputError, match="different classes"):
        read_samples(write_files(tmp_path, make_2018_files("Test", 3)), "isic")


def test_isic_2019_test_weights_are_not_classes(directory):
    table = format_table("image,MEL,NV,UNK,score_weight,validation_weight", "1,0,0,1,0", "0,1,0,1,0", "0,0,1,0,1")
    rows, _ = read_samples(write_files(directory, {"ISIC_2019_Test_GroundTruth.csv": table}), "isic")
    assert rows["label"].tolist() == ["MEL", "NV", "UNK"]


def test_isic_2016_has_no_header(directory):
    tables = {
        "ISBI2016_ISIC_Part3_Training_GroundTruth.csv": format_table("", "benign", "malignant"),
        "ISBI2016_ISIC_Part3_Test_GroundTruth.csv": f"{IDS[2]},0.0\r\n{IDS[3]},1.0\r\n",
    }
    rows, _ = read_samples(write_files(directory, tables), "isic")
    assert rows["label"].tolist() == ["benign", "malignant"] * 2
    assert rows["_split"].tolist() == ["train", "train", "test", "test"]


def test_isic_2017_implies_nevus(directory):
    files = {
        "ISIC-2017_Test_v2_Part3_GroundTruth.csv": format_table(
            "image_id,melanoma,seborrheic_keratosis", "0.0,0.0", "1.0,0.0", "0.0,1.0", ","
        ),
        "input/ISIC-2017_Test_v2_Data_metadata.csv": format_table("image_id,age_approximate,sex", "55,female"),
        f"input/{IDS[0]}_superpixels.png": "",
    }
    rows, source = read_samples(write_files(directory, files), "isic")
    assert rows["label"].tolist() == ["nevus", "melanoma", "seborrheic keratosis"]
    assert set(rows["_split"]) == {"test"}
    assert rows.loc[IDS[0], "sex"] == "female"
    assert source.dropped == {"no label": [IDS[3]]}


def test_isic_2020_prefers_the_table_with_lesion_ids(directory):
    tables = {
        "ISIC_2020_Training_GroundTruth.csv": format_table(
            "image_name,patient_id,diagnosis,benign_malignant,target", "P,unknown,benign,0", "P,melanoma,malignant,1"
        ),
        "ISIC_2020_Training_GroundTruth_v2.csv": format_table(
            "image_name,patient_id,lesion_id,diagnosis,benign_malignant,target",
            "P,L1,unknown,benign,0",
            "P,L2,melanoma,malignant,1",
        ),
    }
    rows, _ = read_samples(write_files(directory, tables), "isic")
    assert rows[["label", "_patient", "_lesion"]].values.tolist() == [["benign", "P", "L1"], ["malignant", "P", "L2"]]


ISIC_2024_LAYOUTS = {
    "challenge": {
        "ISIC_2024_Training_GroundTruth.csv": format_table("isic_id,malignant", "0.0", "1.0"),
        "ISIC_2024_Training_Supplement.csv": format_table("isic_id,lesion_id,iddx_1", ",Benign", "L,Malignant"),
        "input/metadata.csv": format_table("isic_id,patient_id", "P", "Q"),
    },
    "kaggle": {
        "train-metadata.csv": format_table("isic_id,target,patient_id,lesion_id", "0,P,", "1,Q,L"),
        "test-metadata.csv": f"isic_id,patient_id\n{IDS[2]},R",
    },
}


@pytest.mark.parametrize("layout", ISIC_2024_LAYOUTS)
def test_isic_2024_joins_patient_ids(directory, layout):
    rows, _ = read_samples(write_files(directory, ISIC_2024_LAYOUTS[layout]), "isic")
    assert rows[["label", "_patient"]].values.tolist() == [["benign", "P"], ["malignant", "Q"]]
    assert rows["_lesion"].dropna().tolist() == ["L"]


def test_isic_keeps_every_one_hot_class(directory):
    labels = ["MEL", "NV", "SCCKA", "MAL_OTH"]
    table = format_table(f"image,{MILK10K_CLASSES}", *map(encode_milk10k_class, labels))
    rows, _ = read_samples(write_files(directory, {"Training_GroundTruth.csv": table}), "isic")
    assert rows["label"].tolist() == labels


def test_isic_milk10k_labels_both_images_of_a_lesion(directory, tmp_path):
    labels = f"lesion_id,{MILK10K_CLASSES}\nL1,{encode_milk10k_class('SCCKA')}\nL2,{encode_milk10k_class('INF')}"
    write_files(directory, {"MILK10k_Training_GroundTruth.csv": labels})
    with pytest.raises(InputError, match=r"download MILK10k_Training_Metadata\.csv"):
        read_samples(directory, "isic")

    metadata = format_table("isic_id,lesion_id,site", "L1,trunk", "L1,trunk", "L2,foot", "L2,foot")
    dataset = prepare_in_process(
        write_files(directory, {"MILK10k_Training_Metadata.csv": metadata}), "isic", tmp_path / "out"
    )
    rows = dataset.read_table().to_pandas().sort_values("id")
    assert (
        rows[["label", "group", "site"]].values.tolist() == [["SCCKA", "L1", "trunk"]] * 2 + [["INF", "L2", "foot"]] * 2
    )
    assert dataset.summary.malignant == ["SCCKA"]
    assert dataset.summary.benign == ["INF"]


ARCHIVE_METADATA = format_table(
    "isic_id,diagnosis_1,diagnosis_2,diagnosis_3,diagnosis_4,patient_id,lesion_id,fitzpatrick_skin_type",
    'Malignant,Malignant melanocytic proliferations (Melanoma),Melanoma in situ,"Melanoma in situ, Mucosal",P,L1,I',
    "Benign,,,,P,L2,I",
    "Malignant,Malignant epidermal proliferations,A newly listed tumour,,,L3,V",
    "Indeterminate,Indeterminate epidermal proliferations,Solar or actinic keratosis,,,L3,V",
)


def test_isic_archive_download_takes_labels_from_the_hierarchy(directory, tmp_path):
    dataset = prepare_in_process(write_files(directory, {"metadata.csv": ARCHIVE_METADATA}), "isic", tmp_path / "out")
    assert dataset.summary.malignant == ["a newly listed tumour", "melanoma in situ"]
    assert dataset.summary.benign == ["benign"]
    assert dataset.summary.malignancy.unknown == ["solar or actinic keratosis"]
    assert dataset.read_table().sort_by("id")["group"].to_pylist() == ["P", "P", "L3", "L3"]
    assert {"patient_id", "lesion_id", "fitzpatrick_skin_type"} <= set(dataset.summary.other_columns)


def test_isic_label_column_selects_a_level_of_the_hierarchy(directory):
    rows, _ = read_samples(write_files(directory, {"metadata.csv": ARCHIVE_METADATA}), "isic", labels=["Diagnosis 1"])
    assert rows["label"].tolist() == ["malignant", "benign", "malignant", "indeterminate"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (format_table("isic_id,sex", "male"), "no column named 'MEL'.*--label-column"),
        ("file,class\na,b\n", "no column named 'image'"),
        (format_table("image,MEL,NV", "1,1", "0,1"), "row 2.*both mel and nv"),
        (format_table("image,MEL,NV,AK", "1,0,1", "0,0,1", "0,0,1", "0,1,0"), "row 2.*both mel and ak"),
        (format_table("image,MEL,NV,AK", "1,0,0", "0,0,x", "0,0,1", "0,1,0"), "row 3.*'ak' holds 'x'"),
        (format_table("image,MEL,NV", "1,0", "0,1", "0.5,0"), "row 4.*'mel' holds '0.5'"),
    ],
)
def test_isic_refuses_an_invalid_table_with_its_cause(directory, table, cause):
    with pytest.raises(InputError, match=cause):
        read_samples(write_files(directory, {"GroundTruth.csv": table}), "isic")
