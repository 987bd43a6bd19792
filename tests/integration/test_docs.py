"""What the README and the quickstart show is what happens, and the docs' links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Shell

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]
ITEM = r"item_[0-9a-f]{16}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def without_what_varies(line):
    line = re.sub(r"[\d,.]+ m?s\b|>?[\d.]+% sure|job_[0-9a-f]{16}", "_", line)
    return re.sub(ITEM, "ITEM", line).strip()


def transcript(page):
    for block in blocks(page, "console"):
        for entry in block.split("$ twogear ")[1:]:
            command, *shown = [line for line in entry.splitlines() if not line.startswith("$ cd ")]
            yield shlex.split(command), shown


@pytest.fixture
def shell(world):
    world.own_namespace()
    settings = world.settings
    return Shell(
        world.folder,
        TWOGEAR_DATABASE_URL=settings.database_url,
        TWOGEAR_TEMPORAL_ADDRESS=settings.temporal_address,
        TWOGEAR_TEMPORAL_NAMESPACE=settings.temporal_namespace,
    )


def follow(shell, page):
    item, commands = None, list(transcript(page))
    assert len(commands) >= 2
    for words, shown in commands:
        process = shell.start(*(item if word == "ITEM" else word for word in words), stderr=subprocess.STDOUT)
        printed = process.communicate()[0]
        assert process.returncode == (3 if "waiting" in printed else 0), printed
        remaining = map(without_what_varies, printed.splitlines())
        assert all(without_what_varies(line) in remaining for line in shown), printed
        item = next(iter(re.findall(ITEM, printed)), item)
        if words[0] == "init":
            shell.folder /= words[1]


def test_the_quickstart_goes_as_it_says(shell):
    follow(shell, "docs/tutorial/quickstart.md")


def test_the_readme_goes_as_it_says(shell):
    follow(shell, "README.md")
    (example,) = blocks("README.md", "python")
    (script := shell.folder / "example.py").write_text(example)
    done = subprocess.run([sys.executable, script], env=shell.environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", example), done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    readme = (ROOT / "README.md").read_text()
    assert (
        broken
        + [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme]
        == []
    )
