"""Files of a model on the Hugging Face hub. Callers prefix these errors with the setting's name."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

GPT2 = "openai-community/gpt2"


class Unreachable(InputError):
    """The hub did not answer."""


def is_name(text: str) -> bool:
    """Tell whether `text` could name a model on the hub, and so need not exist as a path."""
    return bool(text) and not text.startswith(("/", ".", "~")) and text.count("/") <= 1


def full_name(name: str) -> str:
    return GPT2 if name == "gpt2" else name


def fetch(name: str, *files: str, suffices: Callable[[Path], bool] = Path.is_file) -> Path | None:
    """Return the first of `files` that `suffices`, from the local cache or else from the hub."""
    found = (find(name, file) for find, file in product((cached, download), files))
    return next((file for file in found if file and suffices(file)), None)


@cache  # a sweep checks each of its points
def fetch_extras(name: str, *files: str) -> None:
    """Download those optional `files` that the model has, unless the cache knows of the last one."""
    from huggingface_hub import try_to_load_from_cache

    if try_to_load_from_cache(full_name(name), files[-1]) is None:  # it also knows that a file does not exist
        try:
            for file in files:
                download(name, file)
        except Unreachable:
            logger.warning(f"{name}: the hub did not answer, so any {' or '.join(files)} there is not used.")


def cached(name: str, file: str) -> Path | None:
    """Find a file in the local cache. This uses no network, for which an offline node would wait."""
    from huggingface_hub import errors, try_to_load_from_cache

    for repo in [GPT2, "gpt2"] if full_name(name) == GPT2 else [name]:
        with suppress(errors.HFValidationError, OSError):
            if isinstance(found := try_to_load_from_cache(repo, file), str):
                return Path(found)
    return None


def download(name: str, file: str) -> Path | None:
    """Download a file. Return None if the hub has no such model, or the model no such file."""
    from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url

    try:
        # With no network, a download would retry for half a minute and print each failure.
        get_session().head(hf_hub_url(full_name(name), file), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hf_hub_download(full_name(name), file))
    except errors.GatedRepoError:
        raise InputError("it is gated. Ask for access on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except Exception as error:  # its HTTP library, and so the class of these, changes with the version
        cause = error.__cause__ or error  # a mirror's plain 404 shows only there
        if getattr(getattr(cause, "response", None), "status_code", None) == 404:
            return None
        raise Unreachable(
            "it is not a local path, is not in the hub cache, "
            f"and could not be downloaded ({type(cause).__name__})."
        ) from None
