"""The examples that need torch run as they are written, on a tiny model in place of a download."""

import io
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.helpers import assert_close
from tests.pages import command_lines, run_line, run_python, text_of
from vk_sdpa import reference
from vk_sdpa.graph.files import read_methods
from vk_sdpa.planning.config import VARIANTS

torch = pytest.importorskip("torch")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "? User Bot The What Why And is the of capital France Spain sky blue"
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'user' %}User {{ m.content }} Bot {% else %}{{ m.content }} {% endif %}"
    "{% endfor %}"
)
CHAT, LLM = "python examples/transformers_chat.py", "python examples/executorch_llm.py"

# In the same process as the other exports, which load the exporter and compile the plugin.
with_executorch = pytest.mark.xdist_group("test_llama")


@pytest.fixture(autouse=True)
def _own_folder_and_one_thread(tmp_path, monkeypatch):
    """Idle torch threads spin, and take cores from a software driver."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def executorch():
    pytest.importorskip("executorch.runtime", reason="needs the executorch extra")


@pytest.fixture
def pretrained():
    """A one-layer Llama, in a folder with the real model's name, where transformers looks first."""
    transformers = pytest.importorskip("transformers", reason="needs the transformers extra")
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate(WORDS.split())}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(NAME)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # attention that is far from uniform, so that a wrong key shows
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(NAME)
    return model, tokenizer


def calls(stats):
    return sum(stats[route] for route in VARIANTS)


def documented(page, script):
    (line,) = (line for line in command_lines(text_of(page)) if line.startswith(script))
    return line


def replies_on_the_cpu(model, tokenizer, messages, count):
    chat = []
    for message in messages:
        chat.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
        reply = tokenizer.decode(model.generate(**inputs, max_new_tokens=count)[0, -count:])
        chat.append({"role": "assistant", "content": reply})
        yield reply


def test_the_transformers_example_generates_what_the_cpu_does(pretrained, device):
    from tests.transformers.models import CACHE  # the page gives both of its names

    before = device.stats.copy()

    example = run_python(text_of("docs/transformers.md").replace(" cache=", f" {CACHE}="))

    expected = pretrained[0].generate(**example["inputs"], max_new_tokens=20)
    assert example["tokens"].tolist() == expected.tolist()
    assert calls(device.stats - before) == 20


def test_the_chat_example_replies_as_the_cpu_does(pretrained, device):
    line = documented("docs/transformers.md", CHAT)
    before = device.stats.copy()

    printed = run_line(f"{line} --max-new-tokens 8")

    messages = re.findall('"(.*?)"', line)
    assert printed.splitlines() == list(replies_on_the_cpu(*pretrained, messages, 8))
    assert calls(device.stats - before) == 2 * 8


def test_the_chat_example_asks_for_messages_until_its_input_ends(pretrained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nWhy\n"))

    printed = run_line(f"{CHAT} --max-new-tokens 2")

    (reply,) = replies_on_the_cpu(*pretrained, ["Why"], 2)
    assert printed.splitlines()[1:] == [f"> > {reply}", "> "]


@with_executorch
@pytest.mark.usefixtures("executorch")
def test_the_delegate_example_runs_attention_on_the_device(device):
    before = device.stats.copy()

    example = run_python(text_of("docs/executorch.md", "The delegate"))

    attention = reference.attention(*example["inputs"], causal=True)
    assert_close(example["outputs"][0].numpy(), torch.tensor(attention).sigmoid().numpy(), "f4")
    assert calls(device.stats - before) == 1
    assert "a call of XnnpackBackend" in read_methods("model.pte")["forward"].foreign_ops


@with_executorch
@pytest.mark.usefixtures("executorch")
def test_the_llm_example_exports_generates_and_reuses_its_file(pretrained, device, recwarn):
    line = documented("docs/executorch.md", LLM)
    before = device.stats.copy()

    first, second = run_line(line), run_line(line)

    (reply,) = replies_on_the_cpu(*pretrained, re.findall('"(.*?)"', line), 48)
    assert (first.split()[0], second.split()[0]) == ("Exporting", "Reusing")
    assert first.splitlines()[1] == second.splitlines()[1] == reply
    assert calls(device.stats - before) == 2 * 48
    assert list(Path("build").iterdir()) == [Path("build/SmolLM2-135M-Instruct.pte")]
    assert [each for each in recwarn if each.category is FutureWarning] == []


@with_executorch
@pytest.mark.usefixtures("executorch", "pretrained")
def test_the_llm_example_leaves_no_half_written_program_to_reuse(monkeypatch):
    def fill_the_disk(file):
        file.write(b"half")
        raise OSError("no space left")

    edge = Mock(**{"to_executorch.return_value.write_to_file": fill_the_disk})
    monkeypatch.setattr("torch.export.export", Mock())
    monkeypatch.setattr("executorch.exir.to_edge_transform_and_lower", Mock(return_value=edge))

    with pytest.raises(SystemExit, match="no space left"):
        run_line(f"{LLM} --pte model.pte")

    assert not Path("model.pte").exists()


@with_executorch
@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{CHAT} --max-new-tokens 0", "must be positive"),
        (f"{CHAT} --model ./gone", "./gone"),
        (f"{CHAT} --model base", "no chat template"),
        (f"{LLM} --model base", "no chat template"),
        (f"{LLM} --prompt '{'Why ' * 600}'", "602 tokens"),
    ],
    ids=["no tokens", "no model", "chat on a base model", "llm on a base model", "long prompt"],
)
def test_an_example_names_a_mistake_without_a_traceback(request, capsys, line, named):
    if line.startswith(LLM):
        request.getfixturevalue("executorch")
    shutil.copytree(NAME, "base", ignore=shutil.ignore_patterns("chat_template*"))

    with pytest.raises(SystemExit) as stopped:
        run_line(line)

    assert named in f"{capsys.readouterr().err}{stopped.value}"
    assert not Path("build").exists()
