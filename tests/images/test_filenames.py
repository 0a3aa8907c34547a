import pytest

from skinray import images


@pytest.mark.parametrize(
    "name",
    [
        *(
            ".snapshot",
            "~snapshot",
            "#snapshot",
            ".snapshots",
            ".zfs",
            "@Recently-Snapshot",
            "@GMT-2026.01.02-03.04.05",
        ),
        *("#recycle", "@Recycle", ".recycle", "$RECYCLE.BIN", "RECYCLER", "System Volume Information"),
        *(".Trash", ".Trashes", ".Trash-1000", ".stversions", ".rsync-partial", ".~tmp~", "x.jpg.download"),
        *("@eaDir", ".@__thumb", "__MACOSX", ".ipynb_checkpoints"),
    ],
)
def test_is_system_directory_matches_snapshots_trash_and_thumbnails(name):
    assert images.is_system_directory(name)
    assert images.is_system_file(f"clinic/{name}/2026/x.jpg")


@pytest.mark.parametrize(
    "path",
    [
        *("Thumbs.db", "a/.DS_Store", "a/._x.jpg", "DICOMDIR", ".nfs000000000123abcd00000001", ".trashed-17-x.jpg"),
        *(".x.jpg.Ab12Cd", "a/.IM0001.zzzzzz", "y.jpg.part", "y.jpg.crdownload", "y.JPG.filepart", "y.jpg.6eF5b5dA"),
        *("y.jpg.1a2b3c4d.partial", ".syncthing.y.jpg.tmp", ".azDownload-1234-y.jpg"),
    ],
)
def test_is_system_file_matches_metadata_and_partial_transfers(path):
    assert images.is_system_file(path)


@pytest.mark.parametrize(
    "path",
    [
        *("_DSC0001.JPG", "a [1] 50% #2 é.jpg", ".hidden.jpg", "no extension", "1.2.840.113619.12345678"),
        *("snapshot/x.jpg", "snapshots/x.jpg", "download/x.jpg", "#12/x.jpg", ".2026/x.jpg", "body.part/x.jpg"),
        *("x.part.jpg", "x.jpg.20260102", "x_jpg.rf.0123abcd.jpg"),
    ],
)
def test_is_system_file_keeps_ordinary_names(path):
    assert not images.is_system_file(path)


def test_has_image_suffix_ignores_case_and_excludes_unsupported_formats():
    assert images.has_image_suffix("_DSC0001.JPG")
    assert not images.has_image_suffix("notes.txt")
    assert not images.has_image_suffix("_DSC0001.NEF")
    assert images.has_unsupported_image_suffix("_DSC0001.NEF")


@pytest.mark.parametrize(
    ("path", "error_type", "expected"),
    [
        ("notes.txt", images.NotAnImageError, True),
        ("README", images.NotAnImageError, True),
        ("x.jpg", images.NotAnImageError, False),
        ("x.nef", images.NotAnImageError, False),
        ("x.bin", images.UnsupportedFormatError, False),
        ("x.bin", images.ImageError, False),
        ("video.mp4", images.FileTooLargeError, True),
        ("x.tiff", images.FileTooLargeError, False),
        ("IM0001", images.FileTooLargeError, False),
        ("1.2.840.5", images.FileTooLargeError, False),
    ],
)
def test_is_non_image_file(path, error_type, expected):
    assert images.is_non_image_file(path, error_type("cause")) is expected
