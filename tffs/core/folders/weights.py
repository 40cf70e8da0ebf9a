"""What the names in a saved folder mean: which files vouch for others, and which replace which."""

import json
import posixpath
import re
from collections.abc import Callable, Collection

_INDEX = re.compile(r"(?P<stem>.+)\.(?P<kind>[^.]+)\.index(?P<variant>\.[^.]+)?\.json")
_WHOLE = re.compile(r".+\.(safetensors|bin|pt|pth|h5|msgpack)")
_SHARD_NUMBER = re.compile(r"-\d{5,}-of-\d{5,}(?=\.)")
# tffs adds these digits to a shard's name if the plain name is in use.
_TOKEN = re.compile(r"-[0-9a-f]{8}(?=-\d{5,}-of-)")

# Hugging Face's stems for the same weights in two formats. It loads the safetensors first.
_SAFETENSORS_STEM = {
    "pytorch_model": "model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
}
_USUAL_MODEL = re.compile(rf"({'|'.join(_SAFETENSORS_STEM.values())})(\..+)?\.safetensors")

# Indexes of TensorFlow's checkpoints, of torch.distributed's and of tffs's own.
_OTHER_INDEX = re.compile(r".*\.index|.*\.metadata|.*\.ranks\.json")
_RANKS_FOLDER = re.compile(r"(.+)\.[0-9a-f]{16}\.ranks")
# Files that tell a reader that the rest, indexes included, is there.
_MANIFEST = re.compile(
    r"(.*[._-])?manifest(\.(json|jsonl|txt|csv|ya?ml))?|.*\.tffs\.json|(model_)?index\.json"
    r"|trainer_state\.json|checkpoint|latest|_success",
    re.IGNORECASE,
)


def upload_order(names: Collection[str]) -> list[list[str]]:
    """The data, then indexes, then manifests, of which those in subfolders come first."""
    folders = (_RANKS_FOLDER.fullmatch(posixpath.dirname(name)) for name in names)
    rank_indexes = {folder[1] for folder in folders if folder}
    waves: dict[tuple[int, int], list[str]] = {}
    for name in names:
        base = posixpath.basename(name)
        if _MANIFEST.fullmatch(base):
            wave = 2, -name.count("/")
        else:
            is_index = _INDEX.fullmatch(base) or _OTHER_INDEX.fullmatch(base)
            wave = int(bool(is_index) or name in rank_indexes), 0
        waves.setdefault(wave, []).append(name)
    return [waves[wave] for wave in sorted(waves)]


def model_of(name: str) -> str | None:
    """One name for the whole files and indexes of the same weights. None for any other file."""
    if index := _INDEX.fullmatch(name):
        name = index.expand(r"\g<stem>\g<variant>.\g<kind>")
    if not _WHOLE.fullmatch(name) or _SHARD_NUMBER.search(name):
        return None
    stem, _, rest = name.partition(".")
    if stem in _SAFETENSORS_STEM and name.endswith(".bin"):
        return f"{_SAFETENSORS_STEM[stem]}.{rest.removesuffix('bin')}safetensors"
    return name


def superseded(
    new: Collection[str],
    old: Collection[str],
    read_new: Callable[[str], bytes],
    read_old: Callable[[str], bytes],
) -> list[str]:
    """The `old` files of one folder that the `new` ones replace under another name.

    New shards alone replace nothing, and whatever a new index names stays: other ranks may be
    uploading the rest of the same model.
    """
    models, kept = set(), set(new)
    for name in new:
        if model := model_of(name):
            shards = _shards_in(name, read_new)
            kept |= shards
            if shards or not _INDEX.fullmatch(name):
                models.add(model)
    replaced = {name for name in old if model_of(name) in models}
    for name in replaced.copy():
        named = _shards_in(name, read_old).intersection(old)
        replaced |= {
            shard
            for shard in named
            if models & {_model_of_shard(shard), _model_of_shard(_TOKEN.sub("", shard))}
        }
    # With no index, only Hugging Face's own names are sure to be weights and not data.
    usual = set(filter(_USUAL_MODEL.fullmatch, models))
    replaced |= {name for name in old if _model_of_shard(name) in usual}
    return sorted(replaced - kept)


def _model_of_shard(name: str) -> str | None:
    whole, count = _SHARD_NUMBER.subn("", name)
    return model_of(whole) if count else None


def _shards_in(name: str, read: Callable[[str], bytes]) -> set[str]:
    """Empty unless the file is a sound index."""
    try:
        if _INDEX.fullmatch(name):
            return set(map(posixpath.normpath, json.loads(read(name))["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError):
        pass
    return set()
