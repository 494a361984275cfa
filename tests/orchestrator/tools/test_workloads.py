import gzip
import json

import pytest

from orchestrator.tools.workloads import Item, read_trace
from wire_protocol.errors import StartupError

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
SEMICOLONS = "timestamp;input_length;output_length\n"
MOONCAKE = [
    {"timestamp": 500, "input_length": 1200, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 2000, "input_length": 30, "output_length": 7, "hash_ids": [3]},
]
LINES = "\n".join(map(json.dumps, MOONCAKE))


def read(tmp_path, content, name="trace", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(tmp_path / name, **options)


@pytest.mark.parametrize(
    "content",
    [
        AZURE + "2023-11-16 23:59:59.2500000,1200,5\r\n2023-11-17 00:00:00.7500000,30,7\r\n",
        AZURE + "2023-11-16T10:00:01.5Z,30,7\n\n,,\n2023-11-16T11:00:00+01:00,1200.0,5",
        AZURE + '11/16/2023 1:00:00.0 PM,"1,200",5\n11/16/2023 1:00:01.5 PM,30,7\n',
        "\ufeffMy export\nsep=;\n;Generated Tokens;timestamp;context_tokens;\n"
        "1;5;16.11.2023 10:00:00,0;1.200;\n2;7;16.11.2023 10:00:01,5;30;\n",
        "timestamp\tinput_length\toutput_length\n0\t1200\t5\n1500\t30\t7\n".encode("utf-16"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == [Item(0.0, 1200, 5), Item(1.5, 30, 7)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"\ufeff# a note\r\n{LINES}\r\n\r\n"),
        ("a.md", f"```json\n{LINES.replace('1, 2]', '1.0, 2.0]')}\n```"),
        ("a.json", json.dumps(MOONCAKE[::-1], indent=2)),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        (
            "a.csv",
            'timestamp,input_length,output_length,hash_ids\n0,1200,5,"[0, 1, 2]"\n1500,30,7,3',
        ),
    ],
)
def test_mooncake_as_people_save_it(tmp_path, name, content):
    assert read(tmp_path, content, name) == [Item(0, 1200, 5, (0, 1, 2)), Item(1.5, 30, 7, (3,))]


@pytest.mark.parametrize(
    ("rows", "seconds"),
    [
        ("0;9;9\n1.500;9;9", 1.5),
        ("0;9;9\n1,500;9;9", 1.5),
        ("1.001;1.200;9\n2.501;9;9", 1.5),
        ("1.001;9;9\n1.001.001,5;9;9", 1000.0005),
        ("0;9;9\n1 500;9;9", 1.5),
        ("0.000;9;9\n1.500;9;9", 0.0015),
        ("0,5;9;9\n2,500;9;9", 0.002),
        ("0;9;9\n# a; note; with; many; cells\n#7;9;9\n#TODO\n1500;9;9", 1.5),
    ],
)
def test_the_rest_of_a_table_tells_thousands_from_decimals(tmp_path, rows, seconds):
    assert [item.arrival for item in read(tmp_path, SEMICOLONS + rows)] == [0, seconds]


def test_scaling_keeps_the_shared_blocks_in_step(tmp_path):
    first, second = read(tmp_path, LINES, time_scale=2, input_scale=0.1, output_scale=0.01)
    assert (second.arrival, second.input_tokens, second.output_tokens) == (3.0, 3, 1)
    assert list(first.pieces()) == [(0, 51), (1, 51), (2, 18)]
    assert list(Item(0, 600, 1, (7,)).pieces()) == [(7, 512), (None, 88)]
    assert len(read(tmp_path, LINES, requests=1)) == 1


def test_more_ids_than_a_prompt_has_room_for_mean_smaller_blocks(tmp_path):
    first, _ = read(tmp_path, LINES.replace("1200", "48").replace("30", "9"))
    assert list(first.pieces()) == [(0, 16), (1, 16), (2, 16)]


def test_a_damaged_archive_is_refused(tmp_path):
    with pytest.raises(StartupError, match="Cannot read the trace"):
        read(tmp_path, gzip.compress(LINES.encode())[:10] + b"\xff" * 40, "a.jsonl.gz")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "ContextTokens"),
        (AZURE, "no request"),
        (AZURE + "17:04.0,10,2", "line 2: '17:04.0' is not a time"),
        (AZURE + "11/16/2023 18:17,10,2", "date and seconds"),
        (AZURE + "01/02/2024 23:59:59,1,2\n02/02/2024 00:00:01,1,2", "line 3.*ambiguous"),
        (AZURE + "2023-11-16 10:00:00,1,200,2", "line 2 has more cells"),
        (AZURE + "2023-11-16 10:00:00,-1,2", "the input length '-1' is not a count"),
        (LINES.replace("[3]", '["3fa9"]'), "line 2: hash_ids must be whole numbers"),
        (SEMICOLONS + "1.500;9;9\n2.500;9;9", "line 2: the time '1.500' can be read two ways"),
        (SEMICOLONS + "0.5;1.200;9\n2.500;9;9", "line 3: the time '2.500' can be read two ways"),
        (SEMICOLONS + "0;9;9\n#N/A;9;9", "line 3: the time '#N/A'"),
        (SEMICOLONS + "0;9;9\n#WERT!;9;9", "line 3: the time '#WERT!'"),
        (AZURE + "########,9,9", "line 2: '########' is not a time"),
        (LINES + '\n{"timestamp": 3}', "line 3: a request needs"),
        (LINES + '\n{"timestamp": 3', "line 3"),
        (LINES.replace("2000", "NaN"), "line 2: the time 'nan'"),
    ],
)
def test_a_bad_trace_names_its_line_and_cause(tmp_path, content, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(tmp_path, content)
