"""Classify files and directories by name. The format of an image is always detected from its content."""

import os
import re

from skinray.images.errors import FileTooLargeError, ImageError, NotAnImageError

_IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
    | {".heic", ".heif", ".hif", ".avif", ".dcm", ".dicom"}
)
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc", ".mef", ".mos", ".mrw"}
    | {".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
    | {".jp2", ".j2k", ".jxl", ".jxr", ".psd", ".exr", ".ppm", ".pgm"}
)

# These directories hold real images, but only as snapshots, deleted files, thumbnails or unfinished copies.
_SYSTEM_DIRECTORY = re.compile(
    r"""
      [.~#]snapshots? | @recently-snapshot | @sharesnap | @gmt-[\d.-]+   # NetApp, Btrfs, Synology, QNAP, Samba
    | \.zfs | \.snap | \.ckpt.* | backups\.backupdb | \.timemachine      # ZFS, CephFS, Dell EMC, Time Machine
    | \.stversions | \.sync | \.dropbox\.cache | files_versions          # Syncthing, Resilio, Dropbox, Nextcloud
    | [.#@$]recycle([. _]?bin)? | recycler | system\ volume\ information # Samba, Synology, QNAP, Windows
    | \.trash(es|-\w+)? | \.dtrash | trashbox | files_trashbin           # Linux, macOS, digiKam, Buffalo, Nextcloud
    | network\ trash\ folder
    | @eadir | \.@__thumb | \.thumbnails | \.wdmc | \.picasaoriginals    # thumbnail caches
    | __macosx | \.appledouble | \.spotlight-v100 | \.fseventsd | \.documentrevisions-v100
    | \.?temporary\ ?items | \.rsync-partial | \.~tmp~ | \.@upload_cache | \.tmp\.drive(up|down)load
    | .+\.\w+\.download                                                  # Safari downloads into a directory
    | \.ipynb_checkpoints | \.git | \.svn | \.hg | \.dvc
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SYSTEM_FILE = re.compile(
    r"""
      (eh)?thumbs\.db | desktop\.ini | \.ds_store | dicomdir | \._.*
    | \..+\.[a-z0-9]{6}                                                  # rsync: .x.jpg.Ab12Cd
    | .+\.(part|partial|filepart|crdownload|opdownload|download|gstmp|te?mp|!qb|!ut|!sync|_copying_)
    | .+\.[a-z]{3,5}\.(?!\d+$)[0-9a-f]{8}                                # AWS CLI: x.jpg.6eF5b5dA
    | \.(azdownload-|pureftpd-upload\.|goutputstream-).+ | \.in\..+\.    # AzCopy, Pure-FTPd, GNOME, ProFTPD
    | \.(nfs|fuse_hidden|smbdelete)[0-9a-f.]+                            # deleted while open
    | \.(trashed|pending)-\d+-.+                                         # Android
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def has_image_suffix(path: str) -> bool:
    """Return whether `path` has the suffix of a format that skinray decodes."""
    return _get_suffix(path) in _IMAGE_SUFFIXES


def has_unsupported_image_suffix(path: str) -> bool:
    """Return whether `path` has the suffix of an image format that skinray does not decode, such as camera raw."""
    return _get_suffix(path) in _UNSUPPORTED_IMAGE_SUFFIXES


def is_system_directory(name: str) -> bool:
    """Return whether `name`, one path component, is a snapshot, trash, thumbnail or temporary directory."""
    return _SYSTEM_DIRECTORY.fullmatch(name) is not None


def is_system_file(relative_path: str) -> bool:
    """Return whether a file is operating system metadata, a partial transfer, or below a system directory.

    `relative_path` is `/`-separated and relative to the root that the user named, which may itself be a snapshot.
    """
    *directories, name = relative_path.split("/")
    return _SYSTEM_FILE.fullmatch(name) is not None or any(map(is_system_directory, directories))


def is_non_image_file(path: str, error: ImageError) -> bool:
    """Return whether the file at `path`, which raised `error`, should be skipped instead of reported as an error.

    A text file is skipped, while a `.jpg` that contains no image is an error.
    """
    if has_image_suffix(path) or has_unsupported_image_suffix(path):
        return False
    if isinstance(error, FileTooLargeError):
        # The content is unread, so only the name distinguishes a video from DICOM, whose suffix is empty or numeric.
        return _get_suffix(path)[1:2].isalpha()
    return isinstance(error, NotAnImageError)


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
