"""The examples in the docs run as they are written. test_docs_models.py has those on torch."""

import json
import re
import shutil
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import vk_sdpa
from tests.graph.cases import PROGRAMS, attend_length_first
from tests.helpers import ROOT, assert_close, normal
from tests.pages import PAGES, blocks, command_lines, run_line, run_python, spans, table, text_of
from vk_sdpa import reference
from vk_sdpa.bench import targets, tuner
from vk_sdpa.bench.suites import EXECUTORCH, MODELS, SUITES
from vk_sdpa.cases import Case
from vk_sdpa.cli import app
from vk_sdpa.planning.config import SIZES, VARIANTS, Config

CLI, DEVICES, DELEGATE = "docs/command-line.md", "docs/devices.md", "docs/executorch.md"
DECODE, PREFILL = Case.parse("1,4/2,1x100,16"), Case.parse("1,4/2,70x100,16")
LINES = [line for page in PAGES for line in command_lines(text_of(page))]
SPANS = sorted({span for page in PAGES for span in spans(text_of(page))})


def lines_of(command):
    lines = [line for line in LINES if line.split()[:2] == ["vk-sdpa", command]]
    assert lines, f"no page has an example of {command}"
    return pytest.mark.parametrize("line", lines)


@pytest.fixture
def folder(tmp_path, monkeypatch, device):
    """Where the examples run. It has the files that they name, and a tuning file of its own."""
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    (tmp_path / "build").mkdir()
    for name in "model.pte", "build/SmolLM2-135M-Instruct.pte":
        shutil.copy(PROGRAMS / "gqa_cached.pte", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_SDPA_TUNING", str(tmp_path / "tuning.json"))
    device.plans.clear()
    yield tmp_path
    device.plans.clear()


@pytest.fixture
def brief(folder, monkeypatch):
    """Cuts minutes of work to a second: tiny shapes that share their pipelines, and few configs."""

    def tiny(cases):
        return list(dict.fromkeys(DECODE if case.q_len == 1 else PREFILL for case in cases))

    bench, tune, check = (sys.modules[f"vk_sdpa.cli.{name}"] for name in ("bench", "tune", "check"))
    candidates = tuner.candidates
    for command in bench, tune:
        monkeypatch.setattr(command, "cases_of", lambda *given: tiny(targets.cases_of(*given)))
    monkeypatch.setattr(bench, "EXECUTORCH", tiny(EXECUTORCH))
    monkeypatch.setattr(tuner, "candidates", lambda *given: candidates(*given)[:2])
    monkeypatch.setattr(check, "ROUTES", [Config("small")])


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_examples_run_on_the_device(page, device):
    before = device.stats["submits"]

    run_python(text_of(page))

    assert device.stats["submits"] > before


def test_no_example_is_without_a_test():
    """A new page or kind of command line fails here, until a test runs it."""
    with_python = [page for page in PAGES if blocks(text_of(page), "python")]
    assert with_python == ["README.md", "docs/api.md", DELEGATE, "docs/transformers.md"]
    sections = "The delegate", "Attention-only programs"
    assert blocks(text_of(DELEGATE), "python") == [
        code for section in sections for code in blocks(text_of(DELEGATE, section), "python")
    ]
    run_here = r"vk-sdpa (explain|inspect|run|bench|tune|check)\b"
    run_on_models = r"python examples/(executorch_llm|transformers_chat)\.py"
    for_developers = r"(\w+=\w+ )?(make|pip install|pytest|python (-m )?benchmarks)\b"
    known = re.compile(f"{run_here}|{run_on_models}|{for_developers}")
    assert [line for line in LINES if not known.match(line)] == []


@lines_of("explain")
def test_explain_prints_a_plan_and_runs_nothing(line, device):
    before = device.stats.copy()

    printed = run_line(line)

    config = Config.parse(re.search(r"(?m)^config +(.*)", printed)[1])
    for forced in re.findall(r"--config (\S+)", line):
        assert Config.parse(forced).over(config) == config
    assert ("(described)" in printed) == ("--device" in line)
    assert (device.stats - before)[config.route] == 0


@lines_of("bench")
@pytest.mark.usefixtures("brief")
def test_bench_times_right_results(line, device):
    before = device.stats.copy()

    printed = run_line(line)

    if "--json" in line:
        rows = json.loads(Path(line.split()[-1]).read_text())["results"]
        routes = [Config.parse(row["config"]).route for row in rows if row["verdict"] == "ok"]
    else:
        routes = re.findall(r"(?m)^ *\d+ +\S+ +([a-z]+).* ok$", printed)
    assert routes
    assert set(routes) >= set(re.findall(r"--config (\S+)", line)) - {"auto"}
    assert (set(routes) == {"decode"}) == ("--decode-only" in line)
    assert all((device.stats - before)[route] for route in routes)


@lines_of("tune")
@pytest.mark.usefixtures("brief")
def test_what_tune_saves_is_what_explain_shows(line, monkeypatch):
    monkeypatch.setattr(tuner.Outcome, "beats_default", True)  # whatever the clock says

    saved = re.findall(r"(?m)^(\S+) +saved +(\S+)", run_line(line))

    assert len(saved) == 2
    for shape, config in saved:
        plan = json.loads(run_line(f"vk-sdpa explain {shape} --json"))
        assert (plan["row"], plan["config"]) == ("tuned", config)


@lines_of("check")
@pytest.mark.usefixtures("brief")
def test_check_writes_a_report(line, device):
    run_line(line)

    report = Path(line.split()[-1]).read_text()
    assert device.info.driver in report
    assert report.endswith("\n5 ok\n")


@lines_of("inspect")
@pytest.mark.usefixtures("folder")
def test_inspect_prints_the_fields_that_are_shown(line):
    def outline(output):
        title, *rows = output.splitlines()
        return re.sub(r"\d+", "N", title), [row.split()[0].strip("─") for row in rows]

    (shown,) = blocks(text_of(DELEGATE, "Inspect"), "console")

    assert outline(run_line(line)) == outline(shown.removeprefix(f"$ {line}\n"))


@lines_of("run")
@pytest.mark.usefixtures("folder")
def test_a_program_gives_attention_from_python_and_from_the_command(line, device):
    before = device.stats.copy()

    example = run_python(text_of(DELEGATE, "Attention-only programs"))
    run_line(line)

    expected = attend_length_first(*(example[name] for name in "qkv"), causal=True)
    assert_close(example["out"], expected, np.float32)
    assert_close(np.load("out.npz")["out0"], expected, np.float32)
    assert (device.stats - before)[device.last_plan.route] == 2


def test_the_example_of_a_tuning_file_is_obeyed(folder, device):
    (example,) = blocks(text_of(CLI, "The tuning file"), "json")
    ((identity, entries),) = json.loads(example)["devices"].items()
    ((shape, entry),) = entries.items()
    own = example.replace(json.dumps(identity), json.dumps(device.identity))
    (folder / "tuning.json").write_text(own)

    plan = json.loads(run_line(f"vk-sdpa explain {shape} --json"))

    config = Config.parse(plan["config"])
    assert (plan["row"], Config.parse(entry["config"]).over(config)) == ("tuned", config)


def test_the_listed_shapes_and_targets_are_those_that_exist():
    text = text_of(CLI, "Shapes and targets")
    shapes = [shape.strip("`") for shape, _ in table(text)]
    names = set(spans(text.partition("A target is")[2])) - {"bench", ".pte"}

    assert [Case.parse(shape).kv_dtype.name for shape in shapes] == [
        "float16",
        "bfloat16",
        "float16",
        "int8",
    ]
    assert names == set(SUITES | MODELS)


def test_the_examples_of_forcing_a_kernel_force_it(device):
    text = text_of(DEVICES, "Forcing a kernel")
    configs = re.findall(r'"(\S+)"`', text)
    q, k, v = (normal(shape).astype(np.float16) for shape in DECODE.shapes)

    for config in configs:
        assert_close(
            vk_sdpa.attention(q, k, v, config=config), reference.attention(q, k, v), q.dtype
        )
        assert Config.parse(config).over(device.last_plan.config) == device.last_plan.config
    assert len(configs) == 2
    assert tuple(field.strip("`") for field, _ in table(text)) == SIZES


def test_the_listed_routes_are_those_that_exist():
    assert [row[0].strip("`") for row in table(text_of(DEVICES, "Routes"))] == list(VARIANTS)


@pytest.mark.parametrize(
    ("column", "name"), list(enumerate(["adreno-740", "adreno-830", "rdna3", "apple-m1"], 1))
)
def test_the_table_of_registers_is_of_the_default_routes(column, name):
    rows = table(text_of(DEVICES, "Registers and spills"))

    plans = [run_line(f"vk-sdpa explain {row[0].strip('`')} --device {name}") for row in rows]

    assert rows
    assert [re.search(r"(?m)^config +([^,]+)", plan)[1] for plan in plans] == [
        row[column].split()[0] for row in rows
    ]


def test_commands_that_the_prose_mentions_exist_with_their_options():
    commands = get_command(app).commands
    options = {
        name: {"--help", *(option for each in command.params for option in each.opts)}
        for name, command in commands.items()
    }
    mentions = [span.split()[1:] for span in SPANS if re.match(r"vk-sdpa \w", span)]

    assert {name for name, *_ in mentions} == set(commands)
    for name, *words in mentions:
        assert {word for word in words if word.startswith("--")} <= options[name]
    assert {span for span in spans(text_of(CLI)) if span.startswith("--")} <= set().union(
        *options.values()
    )


def test_commands_for_developers_name_what_exists():
    """They install, build or take minutes, so they are not run."""
    text = "\n".join(LINES + SPANS)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    makefile = (ROOT / "Makefile").read_text()
    exists = {
        r"(?m)^make (\S+)": lambda target: f"\n{target}:" in makefile,
        r'pip install "\.\[(.*)\]"': lambda extras: (
            set(extras.split(",")) <= set(project["optional-dependencies"])
        ),
        r"python -m (\S+)": find_spec,
        r"(?:python|pytest) (\w+/\S+)": lambda path: (ROOT / path).exists(),
    }
    for pattern, is_there in exists.items():
        names = re.findall(pattern, text)
        assert names
        assert [name for name in names if not is_there(name)] == []


def test_the_architecture_names_files_that_exist():
    names = set(re.findall(r"[\w/]+\.(?:py|glsl|comp)\b", text_of("docs/architecture.md")))
    folders = "vk_sdpa", "shaders", "tests"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]

    assert names
    assert [n for n in names if "NAME" not in n and not any(f.match(n) for f in files)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text_of(page))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []
