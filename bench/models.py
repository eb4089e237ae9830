"""TabPFN's full-size architecture, for the benchmarks of `predict`."""

import tabpfn
from tabpfn.architectures import tabpfn_v3_5
from tabpfn.base import ModelSpecs

from timing import SMALL_MODEL


def make_full_size_model() -> ModelSpecs:
    """A `model_path` with random weights, which take as long as trained ones."""
    config = tabpfn_v3_5.TabPFNV3p5Config(max_num_classes=10, num_buckets=5000)
    settings = tabpfn.TabPFNRegressor(model_path=SMALL_MODEL).get_inference_config()
    model = tabpfn_v3_5.get_architecture(config).eval()
    print(f"Full size: {sum(p.numel() for p in model.parameters()) / 1e6:.0f}M parameters")
    return ModelSpecs(model=model, architecture_config=config, inference_config=settings)
