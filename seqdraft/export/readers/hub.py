"""Files from the Hugging Face Hub, through its own cache."""

import re
from contextlib import suppress
from pathlib import Path

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.folder import MANIFEST
from seqdraft.errors import SeqdraftError

ENTRY_FILES = ("config.json", "adapter_config.json", MANIFEST)  # the files that mark a model, an adapter and a bundle


class NotCachedError(SeqdraftError):
    """We are offline, and the cache has neither the file nor a record that there is none."""


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """The folder of a given commit, or else of the main branch as it was last downloaded.

    The cache's layout is read directly, because importing the Hub's client takes half a second.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    if revision is None and (main := root / "refs" / "main").is_file():
        revision = main.read_text("ascii", errors="replace").strip()
    if revision is None or not _is_commit(revision):
        return None
    folder = root / "snapshots" / revision
    return folder if any((folder / name).is_file() for name in ENTRY_FILES) else None


def snapshot(repository: str, revision: str | None) -> Path:
    """The folder, named by its commit, that the repository's files are fetched into."""
    for name in ENTRY_FILES:
        with suppress(NotCachedError):
            if path := fetch(repository, name, revision):
                return path.parent
    at = f" at revision {revision}" if revision else ""
    if offline():
        raise SeqdraftError(
            f"{repository} is not a folder here, the Hub cache does not hold it{at}, and HF_HUB_OFFLINE is set. "
            "Check the name, or unset that to download it."
        )
    raise SeqdraftError(
        f"{repository} is not a folder here, and the Hugging Face Hub gave no config.json for it{at}. Check the "
        "name; for a private model, run `hf auth login`."
    )


def fetch(repository: str, name: str, revision: str | None) -> Path | None:
    """A file, or None if the Hub has said that there is none of that name.

    Any other failure is an error: taken for a missing file, it would lose the model's settings for good.
    """
    from huggingface_hub import errors, hf_hub_download

    # The client records only the Hub's own "not found", and not a mirror's plain 404.
    absent = cache_folder() / "absent" / digest(repository, revision, name)
    try:
        if _is_commit(revision) and _known_absent(repository, name, revision):
            return None
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or (offline() and absent.exists()):
            with suppress(OSError):
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()
            return None
        if offline():
            raise NotCachedError(
                f"The Hub cache has no {name} of {repository} and no record that there is none, and HF_HUB_OFFLINE "
                "is set. Unset that once to download the rest. To use only the files that are here, give their "
                f"folder: {cached_snapshot(repository, revision)}"
            ) from error
        if status in (401, 403):
            raise _refused(repository, name, f"status {status}") from error
        raise SeqdraftError(
            f"{repository} is not a folder here, and the Hugging Face Hub could not be reached for its {name}. "
            "Check the name and the connection, or set HF_HUB_OFFLINE=1 to use only what is already downloaded."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise SeqdraftError(f"{repository} has no revision {revision}. Give a branch, a tag or a commit.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise _refused(repository, name, _first_line(error)) from error
    except Exception as error:  # a full disk, or a broken transfer in whichever HTTP library the client uses
        raise SeqdraftError(
            f"Could not download {name} of {repository}: {_first_line(error)}. Check the connection and the free "
            "space, and try again."
        ) from error


def offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _known_absent(repository: str, name: str, commit: str | None) -> bool:
    """Whether the cache remembers that a commit lacks a file: from asking for it, or from `hf download`'s list."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    if (known := try_to_load_from_cache(repository, name, revision=commit)) is not None:
        return not isinstance(known, str)
    try:
        return all(file.path != name for file in get_cached_repo_tree(repository, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return False


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def _refused(repository: str, name: str, reason: str) -> SeqdraftError:
    return SeqdraftError(
        f"{repository} is neither a folder here nor a model whose {name} the Hugging Face Hub will serve ({reason}). "
        "Check the name; for a private or gated model, run `hf auth login` with a token that may read it."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
