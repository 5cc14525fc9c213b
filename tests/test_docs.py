import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["PAGES"]


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == PAGES[name](), "run `make docs`"


def test_every_link_leads_to_a_file():
    broken = [
        (page.name, target)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert broken == []


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def test_the_compilers_example_runs():
    (example,) = fenced("compiler.md", "python")
    exec(example, names := {})
    assert len(names["program"]) == 2
    assert {64 * 40, 3} <= set(names["arguments"])


def test_the_walk_through_one_layer_prints_what_it_shows(capsys):
    exec(*fenced("one-layer.md", "python"), {})
    assert [capsys.readouterr().out] == fenced("one-layer.md", "text")
