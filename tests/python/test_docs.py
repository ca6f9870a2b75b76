"""The manual's examples run, its links lead somewhere, and its support tables are current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import foveal
from foveal._cli import main

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# A page's `python` blocks are one program. Blocks marked `py` are signatures, or need a GPU or a model.
PROGRAMS = {
    name: program
    for name, page in PAGES.items()
    if (
        program := "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    )
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", PROGRAMS)
def test_examples_run(name, tmp_path):
    for module in re.findall(r"^(?:import|from) (torch|transformers)\b", PROGRAMS[name], re.MULTILINE):
        pytest.importorskip(module)
    script = tmp_path / "example.py"
    script.write_text(PROGRAMS[name])
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_readme_links_to_every_page():
    readme = PAGES["README.md"].read_text()
    linked = {ROOT / target for target in re.findall(r"\]\((docs/[^)#]+)", readme)}
    assert [
        page.name for page in ROOT.glob("docs/*") if page.suffix in ("", ".md") and page not in linked
    ] == []


def test_support_tables_are_current(capsys):
    if "sm_90a" not in foveal.cuda_architectures():
        pytest.skip("this build leaves some kernels out")
    assert main(["info", "--markdown"]) == 0
    assert capsys.readouterr().out == PAGES["docs/support.md"].read_text()
