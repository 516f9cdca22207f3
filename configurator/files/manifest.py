"""A folder's manifest: a digest of each file as we wrote it, which shows what was edited since."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from configurator.files.staging import Staging

MANIFEST_NAME = ".generated.json"
RECIPE_NAME = "recipe.yaml"
REQUEST_NAME = "request.yaml"
GITIGNORE_NAME = ".gitignore"
TUNER_LOCK_NAME = ".tuner.lock"
# A job's files that are not committed. Their digests stand apart, and so are in no pull request.
LOCAL_FILES = ("candidates/", "report.html")
LOCAL_MANIFEST_NAME = ".generated.local.json"
MERGED = "merged:"  # before the digest of a file that we wrote with a user's edits in it
_LARGEST_OWN_FILE_BYTES = 2**26

Content = str | bytes
Digests = dict[str, list[str]]


def as_bytes(content: Content) -> bytes:
    return content.encode() if isinstance(content, str) else content


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # git may change line ends


def digest_on_disk(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_OWN_FILE_BYTES:
        return None
    return digest_of(path.read_bytes())


def read_manifest(folder: Path) -> Digests:
    return _entries(folder, LOCAL_MANIFEST_NAME) | _entries(folder, MANIFEST_NAME)


def _entries(folder: Path, manifest: str) -> Digests:
    """Return a manifest's digests for files inside the folder, or none if it is damaged."""
    try:
        entries = json.loads((folder / manifest).read_bytes())["files"].items()
        return {
            name: [str(digest) for digest in digests]
            for name, digests in entries
            if (folder / name).resolve() == folder.resolve().joinpath(*PurePosixPath(name).parts)
            and (folder / name).resolve().is_relative_to(folder.resolve())
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        return {}


def _manifest_bytes(digests: Digests) -> bytes:
    return (json.dumps({"format": 1, "files": digests}, indent=1, sort_keys=True) + "\n").encode()


def write_manifest(folder: Path, digests: Digests, staging: Staging) -> None:
    is_job = RECIPE_NAME in digests
    local = {name: x for name, x in digests.items() if is_job and name.startswith(LOCAL_FILES)}
    shared = {name: x for name, x in digests.items() if name not in local}
    if local:
        staging.write(folder / LOCAL_MANIFEST_NAME, _manifest_bytes(local))
    staging.write(folder / MANIFEST_NAME, _manifest_bytes(shared))
    if not local:
        staging.remove(folder / LOCAL_MANIFEST_NAME)


def generated_names(folder: Path) -> list[str]:
    return list(read_manifest(folder))


def is_in_manifest(folder: Path, name: str) -> bool:
    return name in read_manifest(folder)


def changed_files(folder: Path, files: Mapping[str, Content]) -> list[str]:
    """Return the names of the committed files that writing `files` would change."""
    return [
        name
        for name, content in files.items()
        if not name.startswith(LOCAL_FILES)
        and digest_on_disk(folder / name) != digest_of(as_bytes(content))
    ]
