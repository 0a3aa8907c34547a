import pytest

from skinray.errors import InputError
from tests.support.sources import read_samples, write_files


@pytest.fixture
def resolve_paths(tmp_path):
    """A function that returns the local path of each of a table's `references`, or None where the file is missing."""

    def resolve(local_paths: list[str], references: list[str]) -> list[str | None]:
        images_uri = write_files(tmp_path / "media", dict.fromkeys(local_paths, ""))
        write_files(tmp_path, {"labels.csv": "image,label\n" + "".join(f"{cell},x\n" for cell in references)})
        rows, _ = read_samples(tmp_path / "labels.csv", "csv", images_uri)
        paths_by_line = dict(zip(rows["_line"], rows["_uri"].str.removeprefix(f"{images_uri}/"), strict=True))
        return [paths_by_line.get(line) for line in range(2, len(references) + 2)]

    return resolve


@pytest.mark.parametrize(
    "template",
    [
        "/kaggle/input/set/{}/a b.jpg",
        "/kaggle/input/set/{}/A B",
        "../input/set/{}/a b.jpg",
        "data/set/{}/a b.jpg",
        "C:\\Users\\ann\\{}\\a b.JPG",
        "\\\\server\\share\\{}\\a b.jpg",
        "file:///C:/set/{}/a%20b.jpg",
        "gs://bucket/{}/a b.jpg",
        "https://example.invalid/{}/a%20b.jpg?signature=1",
        "/data/local-files/?d=set/{}/a%20b.jpg",
        "/data/local-files/?d=set%5C{}%5Ca%20b.jpg",
        "http://example.invalid/data/local-files/?d={}%2Fa%20b.jpg",
    ],
)
def test_resolve_references_matches_remote_paths_by_suffix(resolve_paths, template):
    references = [template.format(directory) for directory in ("mel", "nv", "absent")]
    local_paths = ["mel/a b.jpg", "nv/a b.jpg", "unlisted/a b.jpg"]
    assert resolve_paths(local_paths, references) == ["mel/a b.jpg", "nv/a b.jpg", None]


@pytest.mark.parametrize("local_path", ["upload/3/000004d8-a.jpg", "000004d8-a.jpg", "media/000004d8-a.jpg", "a.jpg"])
def test_resolve_references_finds_label_studio_uploads(resolve_paths, local_path):
    assert resolve_paths([local_path], ["/data/upload/3/000004d8-a.jpg"]) == [local_path]


def test_resolve_references_accepts_several_machines_in_one_table(resolve_paths):
    references = ["a.jpg", "/kaggle/input/b.jpg", "D:\\set\\c.jpg", "/data/local-files/?d=set/d.jpg"]
    local_paths = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
    assert resolve_paths(local_paths, references) == local_paths


@pytest.mark.parametrize("prefix", ["/remote/", "C:/", "", "{local}/"])
def test_resolve_references_gives_a_missing_file_no_other_file_of_its_name(resolve_paths, tmp_path, prefix):
    references = [prefix.format(local=tmp_path / "media") + path for path in ("mel/1.jpg", "mel/2.jpg", "p9/3.jpg")]
    assert resolve_paths(["mel/1.jpg", "2.jpg", "p7/3.jpg"], references) == ["mel/1.jpg", None, None]


def test_resolve_references_refuses_two_paths_that_match_one_file(resolve_paths):
    with pytest.raises(InputError, match=r"row 3.*both match"):
        resolve_paths(["1.jpg"], ["/remote/mel/1.jpg", "/remote/nv/1.jpg"])


@pytest.mark.parametrize("reference", ["a", "/remote/a"])
def test_resolve_references_names_the_images_option_for_an_image_in_two_formats(resolve_paths, reference):
    with pytest.raises(InputError, match=r"row 2.*matches 2 files.*--images"):
        resolve_paths(["jpeg/train/a.jpg", "train/a.dcm"], [reference])
