import shutil

import pytest

from skinray.errors import InputError
from tests.support.sources import make_jpeg_files, read_samples, write_files

DERM7PT = """\
case_num,diagnosis,seven_point_score,pigment_network,streaks,pigmentation,regression_structures,dots_and_globules,\
blue_whitish_veil,vascular_structures,level_of_diagnostic_difficulty,elevation,location,sex,management,clinic,derm,\
case_id,notes
1,melanosis,0,absent,absent,absent,absent,absent,absent,absent,low,flat,back,male,excision,A/A1.jpg,A/A2.jpg,,
2,clark nevus,0,typical,regular,diffuse regular,absent,regular,absent,within regression,low,flat,back,male,excision,\
NEL/Nel025.JPG,NEL/Nel026.jpg,,
3,melanoma (0.76 to 1.5 mm),7,atypical,irregular,localized irregular,white areas,irregular,present,linear irregular,\
high,nodular,back,female,excision,FCl/Fcl067.jpg,FCl/Fcl068.jpg,,"a, b"
4,reed or spitz nevus,0,absent,absent,absent,absent,absent,absent,absent,low,flat,back,male,excision,A/A3.jpg,A/A4.jpg,,
"""
PH2 = """\
||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Pigment Network | Dots/Globules | Streaks \
| Regression Areas | Blue-Whitish Veil ||           Colors ||
|| IMD901 ||                        ||                  0 ||         0 |               T |             A |       A \
|                A |                 A ||             3  4 ||
|| IMD902 ||        Lentigo Maligna ||                  2 ||         2 |              AT |            AT |       P \
|                A |                 P ||       3  4  5  6 ||
|| IMD903 ||                        ||                  1 ||         1 |              AT |             T |       A \
|                P |                 A ||                4 ||


Legend for Clinical Diagnosis:
\t0 - Common Nevus; 1 – Atypical Nevus; 2 - Melanoma.
"""


def get_present_concepts(rows, image_id: str) -> set[str]:
    values = rows.loc[image_id].filter(like="concept:")
    return {column.removeprefix("concept:") for column, is_present in values.items() if is_present}


@pytest.mark.parametrize("start", ["", "release_v0", "release_v0/meta/meta.csv"])
def test_derm7pt_reader(tmp_path, start):
    meta = {"meta.csv": DERM7PT, "train_indexes.csv": "indexes\n0\n2\n", "valid_indexes.csv": "indexes\n3\n"}
    write_files(tmp_path / "release_v0/meta", meta | {"test_indexes.csv": "indexes\n1\n"})
    write_files(
        tmp_path / "release_v0/images", make_jpeg_files("A/A2.jpg", "A/A4.jpg", "NEL/Nel026.jpg", "FCL/Fcl068.jpg")
    )
    rows, source = read_samples(tmp_path / start, "derm7pt")

    assert rows["label"].to_dict() == {"A4": "nevus", "Fcl068": "melanoma", "Nel026": "nevus"}
    assert rows["_split"].to_dict() == {"A4": "val", "Fcl068": "train", "Nel026": "test"}
    assert source.has_official_split
    assert len(source.concepts) == 12
    assert source.dropped == {"neither nevus nor melanoma": ["A2"]}
    features = ("streaks", "pigmentation", "dots and globules", "vascular structures")
    assert get_present_concepts(rows, "Nel026") == {
        "typical pigment network",
        *(f"regular {feature}" for feature in features),
    }
    assert get_present_concepts(rows, "Fcl068") == set(source.concepts) - get_present_concepts(rows, "Nel026")
    assert get_present_concepts(rows, "A4") == set()


def test_ph2_reader(tmp_path):
    write_files(tmp_path, {"PH2Dataset/PH2_dataset.txt": PH2.replace("\n", "\r\n").encode("cp1252")})
    for name in ("IMD901", "IMD902", "IMD903"):
        files = (f"{name}_Dermoscopic_Image/{name}", f"{name}_lesion/{name}_lesion", f"{name}_roi/{name}_R1_Label4")
        write_files(
            tmp_path / "PH2Dataset/PH2 Dataset images" / name, make_jpeg_files(*(f"{file}.bmp" for file in files))
        )
    rows, source = read_samples(tmp_path, "ph2")

    assert rows["label"].tolist() == ["nevus", "melanoma", "nevus"]
    assert rows.loc["IMD902", "_uri"].endswith("IMD902_Dermoscopic_Image/IMD902.bmp")
    assert rows.loc["IMD902", "_mask"].endswith("IMD902_lesion/IMD902_lesion.bmp")
    assert [get_present_concepts(rows, name) for name in rows.index] == [
        {"typical pigment network"},
        {"atypical pigment network", "irregular dots and globules", "streaks", "blue-whitish veil"},
        {"atypical pigment network", "regular dots and globules", "regression structures"},
    ]
    assert not source.dropped
    assert rows["_split"].isna().all()


def test_ham10000_reader_accepts_each_directory_twice(tmp_path):
    table = "lesion_id,image_id,dx\nHAM_1,ISIC_0000001,mel\nHAM_2,ISIC_0000002,nv\nHAM_2,ISIC_0000003,nv\n"
    for prefix in ("HAM10000", "ham10000"):
        write_files(
            tmp_path,
            make_jpeg_files(f"{prefix}_images_part_1/ISIC_0000001.jpg", f"{prefix}_images_part_2/ISIC_0000002.jpg"),
        )
    rows, source = read_samples(write_files(tmp_path, {"HAM10000_metadata": table}), "ham10000")
    assert rows["_lesion"].to_dict() == {"ISIC_0000001": "HAM_1", "ISIC_0000002": "HAM_2"}
    assert source.dropped == {"image file is missing": ["ISIC_0000003"]}


@pytest.mark.parametrize("layout", ["{split}/{label}/{name}", "{label}/{split}/{name}"])
def test_folders_reader_finds_split_directories(tmp_path, layout):
    files = [("train", "Mel", "a.jpg"), ("Validation", "mel ", "b.JPG"), ("test", "nv", "c")]
    write_files(
        tmp_path, make_jpeg_files(*(layout.format(split=s, label=label, name=n) for s, label, n in files), "stray.jpg")
    )
    rows, source = read_samples(write_files(tmp_path, {"docs/notes.txt": "", "train/Mel/Thumbs.db": ""}), "folders")
    assert rows[["label", "_split"]].values.tolist() == [["mel", "train"], ["mel", "val"], ["nv", "test"]]
    assert source.dropped["not in a class folder"] == ["stray.jpg"]
    assert source.dropped["not an image"] == ["docs/notes.txt", "train/Mel/Thumbs.db"]


def test_folders_reader_groups_by_subdirectory(tmp_path):
    write_files(tmp_path / "set", make_jpeg_files("mel/p1/a.jpg", "nv/p1/b.jpg", "nv/p2/c.jpg", "nv/p3/d.jpg"))
    assert read_samples(tmp_path / "set", "folders")[0]["_group"].tolist() == ["p1", "p1", "p2", "p3"]
    with pytest.raises(InputError, match="directly holds the classes"):
        read_samples(tmp_path, "folders")


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("ham1000", "Did you mean ham10000"),
        ("csv", "the table itself"),
        *((format, "holds no") for format in ("ham10000", "isic", "pad-ufes-20", "skincon", "derm7pt", "ph2")),
    ],
)
def test_read_source_explains_a_wrong_format(tmp_path, format, cause):
    with pytest.raises(InputError, match=cause):
        read_samples(write_files(tmp_path, make_jpeg_files("a.jpg")), format)


@pytest.mark.parametrize(
    ("directory", "format", "kept_count", "dropped_counts"),
    [
        ("ham10000", "ham10000", 10015, []),
        ("isic2019", "isic", 4, [25327]),
        ("pad-ufes-20", "pad-ufes-20", 20, [2278]),
        ("skincon", "skincon", 839, [460, 2391]),
    ],
)
def test_read_source_reads_the_real_tables(shared_data, directory, format, kept_count, dropped_counts):
    rows, source = read_samples(shared_data / directory, format)
    assert len(rows) == kept_count
    assert sorted(map(len, source.dropped.values())) == dropped_counts
    if format == "skincon":
        assert len(source.concepts) == 22
        assert rows["concept:bulla"].sum() == 1
        assert rows["fitzpatrick_scale"].min() == 1
    if format == "pad-ufes-20":
        assert rows["_patient"].notna().all()
        assert rows["_lesion"].isna().all()


@pytest.mark.parametrize(
    "directory", [".Trash-1000/files", "$RECYCLE.BIN", "#recycle/mel", ".cache", "lost+found", "mel/.picasaoriginals"]
)
def test_folders_reader_skips_hidden_and_system_directories(tmp_path, directory):
    write_files(tmp_path / ".root", make_jpeg_files("mel/a.jpg", "nv/b.jpg", f"{directory}/c.jpg"))
    rows, source = read_samples(tmp_path / ".root", "folders")
    assert rows["label"].to_dict() == {"a": "mel", "b": "nv"}
    assert source.notes[0].startswith("Skipped hidden or system directories")


@pytest.mark.parametrize("format", ["ham10000", "isic", "csv", "folders"])
@pytest.mark.parametrize(("archive_format", "name"), [("zip", "set.zip"), ("gztar", "set.tar.gz")])
def test_read_source_says_to_unpack_an_archive(tmp_path, format, archive_format, name):
    shutil.make_archive(tmp_path / "set", archive_format, write_files(tmp_path / "in", {"labels.csv": "image,label"}))
    with pytest.raises(InputError, match="unpack"):
        read_samples(tmp_path / name, format)


def test_read_source_says_to_unpack_a_zip_that_has_no_suffix(tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", write_files(tmp_path / "in", {"labels.csv": "image,label"}))
    with pytest.raises(InputError, match="zip archive: unpack"):
        read_samples(shutil.move(archive, tmp_path / "download"), "ham10000")


def test_read_source_names_the_archives_in_an_incomplete_directory(tmp_path):
    write_files(tmp_path, {"HAM10000_images_part_1.zip": ""})
    with pytest.raises(InputError, match=r"holds no ham10000_metadata\.csv: unpack HAM10000_images_part_1\.zip"):
        read_samples(tmp_path, "ham10000")
    write_files(tmp_path, {"HAM10000_metadata.csv": "lesion_id,image_id,dx\nHAM_1,ISIC_0000001,mel\n"})
    with pytest.raises(InputError, match=r"no usable image.*unpack HAM10000_images_part_1\.zip"):
        read_samples(tmp_path, "ham10000")
