"""The model that the examples use, and their one option."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TABPFN_DISABLE_TELEMETRY", "1")

SMALL_MODEL = str(Path(__file__).parent / "model" / "tiny-v3.5.safetensors")


def parse_model_path(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model-path", default=SMALL_MODEL, help="default: the small test model")
    return str(parser.parse_args().model_path)
