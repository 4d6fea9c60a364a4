"""The manual and the examples run, and say what is so."""

import re
import runpy
import tomllib

import pytest
from problems import ROOT

import neuralq as nq
from neuralq.cli import config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", text):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            config.Config.model_validate(tomllib.loads(code))
        elif language == "text":
            assert capsys.readouterr().out == code
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()


def test_the_references_list_every_name_and_key():
    api, keys = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "config.md"))
    assert [name for name in nq.__all__ if f"`{name}" not in api] == []
    fields = {key for section in config.Section.__subclasses__() for key in section.model_fields}
    assert [key for key in fields if not re.search(rf"[`\[ ]{key}[`\], ]", keys)] == []


@pytest.mark.parametrize(
    ("name", "pattern", "bound"),
    [
        ("train", r"cost (\S+),", 7),
        ("custom_basis", r"error (\S+)", 5e-3),
        ("own_loop", r"u = .*- (0.63\d)\*x2", 0.64),
        ("cold_bell_lp", r"accepted: cost (\S+),", 7),
        ("online_network", r"30,000 samples: policy error (\S+)", 0.05),
    ],
)
def test_an_example_learns(name, pattern, bound, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(re.search(pattern, capsys.readouterr().out)[1]) < bound
