"""`from_pretrained`: which of a folder's files a class needs, and how an adapter names its base."""

import glob
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

import tffs
from tffs.errors import path_error

_ADAPTER, _BASE = "adapter_config.json", "base_model_name_or_path"
_CONFIGS = ["config.json", "generation_config.json", _ADAPTER]
_LARGE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx\w*|ot|gguf|tflite)")


def from_pretrained(cls: Any, path: str | os.PathLike[str], /, **options: Any) -> Any:
    """`cls.from_pretrained` for a folder in any store. It fetches only what that class needs.

    An adapter that is trained on the model records `path` as its base. Loading that adapter here
    fetches the base too. `PeftModel` takes its base as `model=` instead.
    """
    url = os.fspath(path)
    if "://" in url:
        url = os.path.join(url, options.pop("subfolder", None) or "").rstrip("/")
    elif not os.path.isfile(f"{url}/{_ADAPTER}"):  # A local adapter's base may be in a store.
        return cls.from_pretrained(url, **options)
    folder = _fetch(cls, url, options)
    if "model" in options:
        return cls.from_pretrained(options.pop("model"), folder, **options)
    if not _is_model(cls):
        return cls.from_pretrained(folder, **options)
    if not os.path.exists(f"{folder}/{_ADAPTER}"):
        return _named(cls.from_pretrained(folder, **options), _BasePath(folder, url))
    return _load_adapter(cls, url, Path(folder), options)


class _BasePath(str):
    """A model's local folder, whose copies are its URL.

    PEFT must find config.json here, or it would not save embeddings that were resized. It saves a
    deep copy of its configuration, so other machines get the URL.
    """

    url: str

    def __new__(cls, folder: str, url: str) -> "_BasePath":
        self = super().__new__(cls, folder)
        self.url = url
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.url,)


def _load_adapter(cls: Any, url: str, folder: Path, options: dict[str, Any]) -> Any:
    config = json.loads((folder / _ADAPTER).read_bytes())
    base = config.get(_BASE) or ""
    if "://" not in base:
        if os.path.isabs(base) and not os.path.isdir(base):
            cause = f"The adapter's base is {base!r}, which this machine lacks. Load the base, and "
            cause += "call from_pretrained(PeftModel, path, model=base)"
            raise path_error(FileNotFoundError, url, cause)
        return cls.from_pretrained(str(folder), **options)
    local = _BasePath(_fetch(PreTrainedModel, base, options), base)
    with tempfile.TemporaryDirectory() as view:  # The adapter, with a base that `cls` can open.
        Path(view, _ADAPTER).write_text(json.dumps({**config, _BASE: local}))
        for name in set(os.listdir(folder)) - {_ADAPTER}:
            Path(view, name).symlink_to(folder.absolute() / name)
        return _named(cls.from_pretrained(view, **options), local)


def _named(loaded: Any, path: _BasePath) -> Any:
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # With `output_loading_info`.
    for config in getattr(model, "peft_config", {}).values():
        config.base_model_name_or_path = path
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    model.name_or_path, model.config.name_or_path = path, path.url
    return loaded


def _is_model(cls: Any) -> bool:
    is_auto = re.match("Auto(Peft)?Model|PeftModel", cls.__name__)
    is_ours = cls.__module__.startswith(("transformers.", "peft."))
    return issubclass(cls, PreTrainedModel) or bool(is_auto and is_ours)


def _fetch(cls: Any, url: str, options: dict[str, Any]) -> str:
    tffs.invalidate(url)
    names = tffs.listdir(url)
    code = [name for name in names if name.endswith(".py")]
    # A tokenizer's files have names of every kind.
    small = [name for name in names if not _LARGE.fullmatch(name)]
    folders = []
    if _is_model(cls):
        wanted = [*_CONFIGS, *code, *_weights(url, names, options)]
        wanted += small if "AutoPeft" in cls.__name__ else []  # It reads the tokenizer's size.
        folders = ["custom_generate"]
    elif cls.__name__.endswith("Config"):
        wanted = [*_CONFIGS, *code, options.get("config_file_name") or "config.json"]
    elif re.search("Tokenizer|Processor|FeatureExtractor", cls.__name__):
        wanted = small
        folders = [name for name in small if re.search("(templates|tokenizer|processor)$", name)]
    else:
        return tffs.cached_path(url)
    wanted += filter(None, [options.get("gguf_file")])
    if not any(tffs.isfile(f"{url}/{name}") for name in names if name in wanted):
        cause = f"The folder has no file for {cls.__name__}. Pass one that save_pretrained wrote"
        raise path_error(FileNotFoundError, url, f"{cause}, such as a run's checkpoint-N")
    include = [*map(glob.escape, wanted), *(f"{glob.escape(name)}/" for name in folders)]
    return tffs.cached_path(url, include=include)


def _weights(url: str, names: list[str], options: dict[str, Any]) -> list[str]:
    """The files that transformers would choose, in its order of preference."""
    if options.get("gguf_file"):
        return []
    variant = f".{options['variant']}" if options.get("variant") else ""
    formats = [("model", "safetensors"), ("pytorch_model", "bin")]
    adapter = [name for _, kind in formats if (name := f"adapter_model.{kind}") in names][:1]
    for stem, kind in formats[options.get("use_safetensors") is False :]:
        if (whole := f"{stem}{variant}.{kind}") in names:
            return [whole, *adapter]
        if (index := f"{stem}.{kind}.index{variant}.json") in names:
            shards = json.loads(tffs.read_bytes(f"{url}/{index}"))["weight_map"].values()
            return [index, *set(shards), *adapter]
    return adapter or names  # config.json may give the weights another name.
