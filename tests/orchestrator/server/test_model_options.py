"""`--revision`, `--hf-overrides`, `--chat-template` and `--drain-timeout`, in real processes."""

import json

import pytest

from orchestrator.text.chat import ChatFormat
from orchestrator.text.template_file import check_template, read_template
from tests.support.standalone import SECRET, route, wait_ready, worker
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError

OLD, NEW = "1" * 40, "2" * 40


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read --chat-template .*No such file"),
        (b"\xff", "not UTF-8"),
        (b"", "not a Jinja template"),
        (b"{% for message in messages %}", "--chat-template. .*does not compile"),
        (b"{{ messages | length }}", "leaves out the text"),
        (b"{{ messages[0].content + 1 }}", "cannot write a simple chat"),
    ],
)
def test_a_bad_template_stops_the_start(tmp_path, content, message):
    file = tmp_path / "chat.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(StartupError, match=message):
        check_template(ChatFormat(tmp_path, template=read_template(str(file))))


def test_ranks_router_and_fronts_all_read_the_model_as_the_worker_was_told(tmp_path):
    # The model loads only at the tagged commit, and only with the override.
    repository = tmp_path / "models--someone--tiny"
    config = make_tiny_model("llama", repository / "snapshots" / OLD) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "unheard_of"}))
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(OLD)
    template = tmp_path / "chat.jinja"
    template.write_text("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    env = SECRET | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    given = ("--revision", "v1", "--hf-overrides", '{"hidden_act": "silu"}')
    with worker("someone/tiny", "decode", *given, "--kv-cache-tokens", 1024, env=env) as decode:
        (repository / "refs/v1").write_text(NEW)
        options = ("--routers", 2, "--chat-template", template, "--drain-timeout", 3600)
        with route([], [decode], *options, env=env) as router:
            wait_ready(decode, router)
            chat = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 1}
            assert router.post("/v1/chat/completions", chat)["usage"]["prompt_tokens"] == 5
            router.process.terminate()
            router.wait_for_output("running requests have 3600 s")
