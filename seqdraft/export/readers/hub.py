"""Files from the Hugging Face Hub, through its own cache."""

import re
from pathlib import Path

from seqdraft.errors import SeqdraftError

ENTRY_FILES = ("config.json", "adapter_config.json")  # a model has the first and an adapter the second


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
    if revision is None or not re.fullmatch("[0-9a-f]{40}", revision):
        return None
    folder = root / "snapshots" / revision
    return folder if any((folder / name).is_file() for name in ENTRY_FILES) else None


def snapshot(repository: str, revision: str | None) -> Path:
    """The folder, named by its commit, that the repository's files are fetched into."""
    for name in ENTRY_FILES:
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
    """A file, or None if the repository has none of that name.

    A failed connection is an error: taken for a missing file, it would lose the model's settings for good.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        known = try_to_load_from_cache(repository, name, revision=revision)
        if known is not None and not isinstance(known, str) and re.fullmatch("[0-9a-f]{40}", revision or ""):
            return None  # the cache remembers that this commit lacks it
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if offline() or status in (403, 404):
            return None
        raise SeqdraftError(
            f"{repository} is not a folder here, and the Hugging Face Hub could not be reached for its {name}. "
            "Check the name and the connection, or set HF_HUB_OFFLINE=1 to use only what is already downloaded."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise SeqdraftError(f"{repository} has no revision {revision}. Give a branch, a tag or a commit.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise SeqdraftError(
            f"{repository} is neither a folder here nor a model that the Hugging Face Hub will serve "
            f"({_first_line(error)}). Check the name; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # a full disk, or a broken transfer in whichever HTTP library the client uses
        raise SeqdraftError(
            f"Could not download {name} of {repository}: {_first_line(error)}. Check the connection and the free "
            "space, and try again."
        ) from error


def offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
