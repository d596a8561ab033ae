"""The manual's links, commands and flags exist."""

import re

import pytest
from typer.main import get_command

from rlmech.cli import app
from tests.helpers.docs import PAGES, ROOT, read_code_blocks


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_page_links_to_existing_files_and_headings(page):
    page_path = ROOT / page
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        path = page_path.parent / target if target else page_path
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_page_names_only_existing_commands_and_flags(page):
    root_command = get_command(app)
    command_names = "|".join(root_command.commands)
    for line in re.findall(rf"\brlmech ((?:{command_names}) [^`\n]*)", (ROOT / page).read_text()):
        command, words = root_command, line.split()
        while hasattr(command, "commands") and words[0] in command.commands:
            command = command.commands[words.pop(0)]
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", line)) <= flags, line


def test_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text()

    assert [page for page in PAGES if page != "README.md" and f"({page})" not in readme] == []


def test_getting_started_has_the_readme_config():
    assert read_code_blocks("docs/getting-started.md", "yaml") == read_code_blocks("README.md", "yaml")
