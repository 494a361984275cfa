"""Prints the progress of a server's start and stop for its operator."""

import json
import shlex
import time

import psutil
from rich.console import Console
from rich.text import Text

from orchestrator.launch.layout import Layout
from wire_protocol.ranks import Link


class Progress:
    """Shows a spinner on a terminal, and one plain line for each step anywhere else."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._spinner = self._console.status("")
        self._step = ""

    def say(self, line: str, style: str | None = None) -> None:
        self._console.print(line, style=style)

    def step(self, text: str) -> None:
        if text == self._step:
            return
        self._step = text
        if self._console.is_terminal:
            self._spinner.update(Text(text))
            self._spinner.start()
        else:
            self.say(text)

    def stop(self) -> None:
        self._spinner.stop()

    def show_layout(self, layout: Layout) -> None:
        for role in dict.fromkeys(group.role for group in layout.groups):
            groups = [group for group in layout.groups if group.role is role]
            ranks = [share for group in groups for share in group.ranks]
            threads = sum(share.threads for share in ranks)
            counts: dict[str, float] = {"group": len(groups), "rank": len(ranks), "thread": threads}
            if layout.gpus_per_shard:
                del counts["thread"]
                counts["GPU"] = layout.gpus_per_shard * sum(group.shards for group in groups)
            parts = [_counted(count, noun) for noun, count in counts.items()]
            if (tp_size := groups[0].tp_size) > 1:
                parts.append(f"TP {tp_size}")
            if (node_count := groups[0].node_count) > 1:
                parts.append(f"{node_count} nodes a group")
            self.say(f"{role.capitalize()} pool: {', '.join(parts)}")
        if layout.idle_gpus:
            idle = _counted(layout.idle_gpus, "GPU")
            self.say(f"{idle} will be idle, with this number and size of groups", style="yellow")
        if not layout.context_length:  # Another engine logs the size of its own pool.
            return
        if layout.kv_cache_tokens is None:
            self.say("KV cache: the GPU memory that the model leaves")
            return
        room = f"for sequences of up to {layout.context_length:,}"
        if layout.context_length > layout.kv_cache_tokens:
            room = "and more behind sliding windows"
        self.say(f"KV cache: {layout.kv_cache_tokens:,} tokens a rank, {room}")

    def show_links(self, links: list[Link]) -> None:
        for transport in dict.fromkeys(link.transport for link in links):
            rates = [link.bandwidth for link in links if link.transport == transport]
            self.say(
                f"KV moves by {transport} between {len(rates)} of {len(links)} pairs of ranks, "
                f"at {min(rates) / 1e9:.1f} GB/s or more"
            )

    def show_ready(self, url: str, curl: str) -> None:
        self.stop()
        seconds = time.time() - psutil.Process().create_time()
        self.say(f"Ready at {url} after {seconds:.1f} s. Try:", style="bold green")
        self.say(f"\n{curl}\n")


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'s' * (count != 1)}"


def curl_line(
    url: str, model_name: str, chat: bool, needs_key: bool, certificate: str | None = None
) -> str:
    body: dict[str, object] = {"model": model_name}
    if chat:
        route = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": "Hello"}]
    else:
        route = "/v1/completions"
        body["prompt"] = "Once upon a time"
    words = ["curl", shlex.quote(url + route), "-H 'Content-Type: application/json'"]
    if certificate:
        words += "--cacert", shlex.quote(certificate)
    if needs_key:
        words.append('-H "Authorization: Bearer $TWINPOOL_API_KEY"')
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])
