"""Reads request traces in the Mooncake and Azure formats, for `plan` and `bench` alike."""

import contextlib
import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import dateutil.parser

from wire_protocol.errors import StartupError

BLOCK_TOKENS = 512  # Each of Mooncake's `hash_ids` stands for this many.
MOST_TOKENS = 10_000_000

# The columns are named as `_plain` spells them.
_TIME, _BLOCKS = "timestamp", "hashids"
_MOONCAKE, _AZURE = ("inputlength", "outputlength"), ("contexttokens", "generatedtokens")
_EXPECTED = (
    "timestamp, input_length and output_length (Mooncake), "
    "or TIMESTAMP, ContextTokens and GeneratedTokens (Azure)"
)
_WHOLE = re.compile(r"-?\d+(\.0+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*(?:(?!\1)[.,]0+)?")
_GROUPED_TIME = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*(?:(?!\1)[.,]\d+)?")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_CELL_ERROR = re.compile(r"#{2,}|#[^\s\d#]\S*")  # These are #N/A, #DIV/0!, ### and the like.

Record = tuple[str, dict[str, Any]]  # A record has its place in the file, and its fields.


class Item(NamedTuple):
    """One request of a workload."""

    arrival: float  # This is in seconds after the start.
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # Prompts share a prefix as far as these agree.
    block_tokens: float = BLOCK_TOKENS

    def pieces(self) -> Iterator[tuple[int | None, int]]:
        """Yields the prompt as runs of (block, tokens). A run with no block is never shared."""
        start = 0
        for index, block in enumerate(self.blocks, 1):
            end = min(self.input_tokens, round(index * self.block_tokens))
            if end > start:
                yield block, end - start
            start = end
        if start < self.input_tokens:
            yield None, self.input_tokens - start


def read_trace(
    path: Path,
    requests: int | None = None,
    time_scale: float = 1.0,
    input_scale: float = 1.0,
    output_scale: float = 1.0,
) -> list[Item]:
    """Reads the earliest `requests`, with their times and lengths multiplied by the scales."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data = file.read()
        text = data.decode(json.detect_encoding(data), errors="replace")
        lines = ["" if line.startswith("```") else line for line in re.split(r"\r\n?|\n", text)]
        items = _items(list(_records(lines)))
    except OSError as error:
        raise StartupError(f"Cannot read the trace {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RecursionError, csv.Error, zlib.error) as error:
        raise StartupError(f"Cannot read the trace {path}: {error}.") from error
    items.sort(key=lambda item: item.arrival)
    block_tokens = _block_tokens(items) * input_scale
    return [
        Item(
            round(item.arrival - items[0].arrival, 6) * time_scale,
            max(1, round(item.input_tokens * input_scale)),
            max(1, round(item.output_tokens * output_scale)),
            item.blocks,
            block_tokens,
        )
        for item in items[:requests]
    ]


def _block_tokens(items: list[Item]) -> float:
    """More ids than the prompts have room for mean smaller blocks, or lengths already scaled."""
    hashed = [item for item in items if item.blocks]
    if all((len(item.blocks) - 1) * BLOCK_TOKENS <= item.input_tokens for item in hashed):
        return BLOCK_TOKENS
    return min(BLOCK_TOKENS, max(item.input_tokens / len(item.blocks) for item in hashed))


def _records(lines: list[str]) -> Iterator[Record]:
    """The first line that opens JSON, or that names the columns, decides the format."""
    for index, line in enumerate(lines):
        if re.match(r"\s*(\{|\[\s*(\{|$))", line):
            return _json_records(lines, index)
        for delimiter in ",;\t|" if _TIME in _plain(line) else "":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if _length_columns(dict.fromkeys(map(_plain, header))):
                return _table_records(lines, index, delimiter)
    raise ValueError(f"it must be JSON lines or a table, with {_EXPECTED}")


def _json_records(lines: list[str], first: int) -> Iterator[Record]:
    """Reads objects that have a line each, spread over lines, or stand in an array."""
    text = "\n".join("" if index < first else line for index, line in enumerate(lines))
    between = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*+")
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (gap := between.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        record, position = decoder.raw_decode(text, gap.end())
        if not isinstance(record, dict):
            raise ValueError(f"line {line} must be an object with {_EXPECTED}")
        yield f"line {line}", {_plain(name): value for name, value in record.items()}
        line += text.count("\n", gap.end(), position)


def _table_records(lines: list[str], first: int, delimiter: str) -> Iterator[Record]:
    rows = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    header = next(rows)
    names = list(map(_plain, header))
    records = []
    for row in rows:
        where, cells = f"line {first + rows.line_num}", [cell.strip() for cell in row]
        if not any(cells) or _is_comment(cells) or row == header:
            continue
        if any(cells[len(names) :]):
            raise ValueError(f"{where} has more cells than the header")
        records.append((where, dict(zip(names, cells, strict=False))))
    if _length_columns(dict.fromkeys(names)) == _MOONCAKE:
        _ungroup_times(records, delimiter)
    return iter(records)


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's errors start with # too, in capitals, and their rows are requests."""
    first = cells[0]
    is_error = _CELL_ERROR.fullmatch(first) and first == first.upper() and any(cells[1:])
    return first.startswith("#") and not is_error


def _ungroup_times(records: list[Record], delimiter: str) -> None:
    """Whether 1.500 and 1,500 have thousands or decimals must follow from the rest of the table."""
    times = [fields.get(_TIME, "") for _, fields in records]
    counts = [fields.get(name, "") for _, fields in records for name in _MOONCAKE]
    marks = {_decimal_mark(text) for text in times if not _TWO_WAYS.fullmatch(text)}
    marks |= set(map(_decimal_mark, counts))
    if any(map(str.isdecimal, times)):
        # A format that leaves some numbers bare does not pad others' decimals with zeros.
        padded = [text for text in times if _TWO_WAYS.fullmatch(text) and text.endswith("0")]
        marks |= set(map(_decimal_mark, padded))
    marks.discard(None)
    for (where, fields), text in zip(records, times, strict=True):
        if _TWO_WAYS.fullmatch(text):
            if delimiter == "," and "." in text and not marks:
                continue  # Where commas part the cells, points mark decimals.
            if len(marks) != 1:
                raise ValueError(f"{where}: {_two_ways(text, 'time')}")
            if text[-4] in marks:
                fields[_TIME] = f"{text}0"  # Four decimals cannot be taken for thousands.
                continue
        if grouped := _GROUPED_TIME.fullmatch(text):
            fields[_TIME] = text.replace(grouped[1], "")


def _decimal_mark(text: str) -> str | None:
    """Returns the decimal mark that a number shows, or implies by how it groups thousands."""
    if (grouped := _GROUPED_TIME.fullmatch(text)) and grouped[1] in ".,":
        return "," if grouped[1] == "." else "."
    return decimal[1] if (decimal := re.search(r"([.,])\d+$", text)) else None


def _two_ways(text: str, meaning: str) -> str:
    whole = re.sub(r"[.,]", "", text)
    return f"the {meaning} {text!r} can be read two ways; write {whole}, or {text}0 for a fraction"


def _items(records: list[Record]) -> list[Item]:
    if not records:
        raise ValueError("it holds no request")
    items = []
    for where, fields in records:
        try:
            items.append(_item(fields))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    _refuse_ambiguous_dates(records)
    return items


def _item(fields: dict[str, Any]) -> Item:
    if not (columns := _length_columns(fields)):
        raise ValueError(f"a request needs {_EXPECTED}")
    stamp = str(fields[_TIME]).strip()
    seconds = _number(stamp, "time") / 1000 if columns == _MOONCAKE else _clock(stamp)
    prompt, output = _tokens(fields[columns[0]], "input"), _tokens(fields[columns[1]], "output")
    return Item(seconds, prompt, output, _blocks(fields.get(_BLOCKS)))


def _blocks(value: Any) -> tuple[int, ...]:
    words = re.findall(r"[^\s,;|\[\]()'\"]+", "" if value is None else str(value))
    if bad := next((word for word in words if not _WHOLE.fullmatch(word)), None):
        raise ValueError(f"hash_ids must be whole numbers, and {bad[:40]!r} is not")
    return tuple(int(word.partition(".")[0]) for word in words)


def _length_columns(fields: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in (_MOONCAKE, _AZURE) if {_TIME, *pair} <= fields.keys()), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _tokens(value: Any, side: str) -> int:
    text = str(value).strip()
    # Counts are whole, so a mark before three digits can only group thousands.
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    count = _number(text, f"{side} length")
    if not count.is_integer() or not 0 <= count <= MOST_TOKENS:
        raise ValueError(
            f"the {side} length {text[:40]!r} is not a count from 0 to {MOST_TOKENS:,}"
        )
    return int(count)


def _number(text: str, meaning: str) -> float:
    if "," in text and _TWO_WAYS.fullmatch(text):
        raise ValueError(_two_ways(text, meaning))
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    raise ValueError(f"the {meaning} {text[:40]!r} is not a number")


def _clock(text: str, day_first: bool = False) -> float:
    """Spreadsheets save what they show, which may lack the date or the seconds."""
    if re.search(r"\d\W?[ T]\d\d?:\d\d:\d\d", text):
        with contextlib.suppress(ValueError, OverflowError):
            if re.match(r"\d{4}-\d\d-\d\d[ T][\d:.,+Z-]+$", text):
                moment = datetime.fromisoformat(text)
            else:
                moment = dateutil.parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"{text[:40]!r} is not a time with its date and seconds: 2023-11-16 18:15:46")


def _refuse_ambiguous_dates(records: list[Record]) -> None:
    """Whether the day or the month comes first matters only if the date changes."""
    by_date = {
        str(fields[_TIME]).strip().partition(":")[0]: (where, str(fields[_TIME]).strip())
        for where, fields in records
        if _length_columns(fields) == _AZURE
    }
    shifts = set()
    for where, stamp in by_date.values():
        shifts.add(round(_clock(stamp, day_first=True) - _clock(stamp)))
        if len(shifts) > 1:
            raise ValueError(f"{where}: write dates as 2023-11-16, since {stamp!r} is ambiguous")
