"""The manual's examples run, and what it points to exists.

A page's `bash` and `python` blocks run in order in a temporary directory. `console` blocks need a cluster, a
bucket or hours, so only their `unhaze` commands are parsed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image

from tests.cluster import kill_tree
from tests.support import ROOT, create_hazy_scene, create_scene, find_free_port, require_program
from unhaze.cli import app

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("unhaze/weights/*/README.md")),
]


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in matches if language in languages]


def get_page_name(page):
    return str(page.relative_to(ROOT))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "bash", "python")], ids=get_page_name
)
def test_examples_run(page, clear_photos, tmp_path):
    require_program("curl")
    shutil.copytree(clear_photos, tmp_path / "DATA")
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(["hazy.jpg", "photos/a.jpg", "photos/b.jpg", "photos/c.jpg"]):
        Image.fromarray(create_hazy_scene(240, 320, seed)).save(tmp_path / name)
    for part, create_image in [("hazy", create_hazy_scene), ("clear", create_scene)]:
        (tmp_path / "dataset" / part).mkdir(parents=True)
        Image.fromarray(create_image(240, 320)).save(tmp_path / "dataset" / part / "a.png")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    port = find_free_port()

    for language, code in find_code_blocks(page, "bash", "python"):
        code = code.replace("unhaze serve", f"unhaze serve --port {port}").replace(":8000", f":{port}")
        command = ["bash", "-euc", code] if language == "bash" else [sys.executable, "-c", code]
        with open(tmp_path / "output.log", "w") as log:
            process = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
            try:
                process.wait(900)
            finally:
                if process.returncode is None:
                    kill_tree(process)
        assert process.returncode == 0, f"{code}\n{(tmp_path / 'output.log').read_text()}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_commands_that_cannot_run_here_parse(page):
    commands = typer.main.get_command(app).commands
    for _, code in find_code_blocks(page, "console"):
        for line in re.findall(r"(?:^|\s)unhaze +([^|&>\n]*)", code.replace("\\\n", " ")):
            name, *arguments = shlex.split(line, comments=True)
            assert commands[name].make_context(name, arguments).info_name == name


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=get_page_name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_the_table_of_equations_names_real_code_and_tests():
    text = (ROOT / "docs" / "papers.md").read_text()
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []
    assert [
        name for name in re.findall(r"`([\w/]+\.py)`", text) if not (ROOT / "unhaze" / name).exists()
    ] == []
