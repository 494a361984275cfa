import re

from benchmarks import perplexity
from tests.support.tiny_models import make_tiny_model


def test_fp8_moves_the_predictions_more_than_int8_does(tmp_path, monkeypatch, capsys):
    make_tiny_model("llama", tmp_path)
    monkeypatch.setattr("sys.argv", ["perplexity", str(tmp_path), "--passages", "1"])
    perplexity.main()
    output = capsys.readouterr().out
    plain, int8, fp8 = map(float, re.findall(r"% \| ([\d.]+) \|", output))
    assert 0 == plain < int8 < fp8 < 0.5
