"""SmolLM2-135M (Apache-2.0), for tests that need trained weights."""

import sys
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M"
REVISION = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
FOLDER = Path(sys.prefix, "models", f"SmolLM2-135M-{REVISION[:8]}")
TRANSFORMERS = "5.19.0"
"""vLLM 0.35 runs this architecture through Transformers, and needs a release before 5.26."""


def is_downloaded():
    return all((FOLDER / name).is_file() for name in FILES)


def download():
    from huggingface_hub import hf_hub_download

    if not is_downloaded():
        for name in FILES:
            hf_hub_download(NAME, name, revision=REVISION, local_dir=FOLDER)
