"""The examples and the code in the docs. Those on other packages need the `clients` extra."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

from conftest import ROOT

EXAMPLES = ROOT / "examples"


def require_package(package):
    is_missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"{package} is in the 'clients' extra")


def parse_results(output):
    """The number that ends each line, by the line's label."""
    lines = re.findall(r"^(.+): (-?[\d.]+(?:e[-+]\d+)?)$", output, re.MULTILINE)
    return {label: float(number) for label, number in lines}


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example as a script in this process, which saves importing torch and TabPFN again."""

    def run_script(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        plt.close("all")
        return parse_results(capsys.readouterr().out)

    return run_script


def run_example_in_subprocess(name, **environment):
    command = [sys.executable, EXAMPLES / name]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return parse_results(process.stdout)


def test_quickstart_example_matches_upstream_quantiles(run_example):
    results = run_example("quickstart.py")
    assert results["Mean CRPS"] < 35
    assert results["Largest difference, in standard deviations"] < 1e-4


def test_optimise_example_raises_expected_improvement(run_example):
    initial, final = run_example("optimise.py").values()
    assert final > initial + 3


def test_from_output_example_has_half_normal_tails(run_example):
    results = run_example("from_output.py")
    assert list(results.values()) == pytest.approx([-2, -2, -2, 0.25], abs=0.01)


@pytest.mark.skipif(
    "OLD_TABPFN" not in os.environ, reason="OLD_TABPFN names no directory with 9.0.0"
)
def test_from_output_example_corrects_tails_of_tabpfn_9():
    results = run_example_in_subprocess("from_output.py", PYTHONPATH=os.environ["OLD_TABPFN"])
    assert results["icdf(0.125) in tabpfn 9.0.0"] == -1.5
    assert results["Through Bars.from_output"] == -2


@require_package("tabpfn_extensions")
def test_unsupervised_example_generates_imputes_and_finds_outlier(run_example):
    correlation, error, outlier = run_example("unsupervised.py").values()
    assert correlation > 0.9
    assert error < 0.4
    assert outlier == 7


@require_package("tabpfn_time_series")
def test_time_series_example_matches_upstream_quantiles(run_example):
    level_count, difference = run_example("time_series.py").values()
    assert level_count == 99
    assert difference < 1e-4


@require_package("distributed")
def test_dask_example_matches_single_process():
    """Dask's worker processes import the main module, so the script must be a process's own."""
    row_count, coverage, difference = run_example_in_subprocess("dask_scoring.py").values()
    assert row_count == 19_700
    assert coverage == pytest.approx(0.8, abs=0.05)
    assert difference < 1e-4


@require_package("chronos")
def test_chronos_example_covers_annual_totals(run_example, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "model.safetensors"):
            hf_hub_download("amazon/chronos-bolt-tiny", name)
    except OSError as error:
        pytest.skip(f"amazon/chronos-bolt-tiny cannot be downloaded: {error}")
    results = run_example("chronos_paths.py", "--output", str(tmp_path / "paths.png"))
    assert results["Coverage of 12-month totals with the copula"] >= 0.85
    assert results["Coverage of 12-month totals with independent months"] < 0.7
    assert (tmp_path / "paths.png").stat().st_size > 0


CODE_BY_PAGE = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE_BY_PAGE)
def test_code_in_docs_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(compile(CODE_BY_PAGE[page], page, "exec"), {})
    plt.close("all")


def test_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\(docs/(.+?)\)", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert {page.name for page in ROOT.glob("docs/*.md")} <= set(listed)
