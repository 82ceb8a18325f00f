"""The code in the docs runs, and the reference is complete."""

import re
import subprocess

import pytest

import tensorxfer as tx
from tensorxfer import system
from tests.support.remote import ROOT
from tests.support.scripts import check_page, code_in

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    check_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_example_transport_compiles():
    source = code_in(ROOT / "CONTRIBUTING.md", "cpp")
    assert source
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}", "-xc++", "-"]
    run = subprocess.run(command, input=source, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr


def test_the_reference_names_everything_public():
    with tx.Endpoint() as ep:
        names = {*tx.__all__, *dir(tx.Endpoint), *dir(tx.Transfer), *dir(tx.Ticket), *ep.stats()}
    names.update(system.__all__)
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {name for name in names - words if not name.startswith("_")} == set()


def test_troubleshooting_quotes_real_messages():
    files = [
        *ROOT.glob("csrc/**/*.cpp"),
        *ROOT.glob("csrc/**/*.h"),
        *ROOT.glob("tensorxfer/**/*.py"),
    ]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    quotes = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
