import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
AN_OP_THAT_THE_ENGINE_LACKS = """
longer, x = nn.Sequential(nn.Linear(16, 4), nn.Tanh()), batches[0]
torch.testing.assert_close(qfx.lower(qfx.capture(longer, x), engine=Numpy())(x), longer(x))
"""


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGE, flags=re.DOTALL))


def without_times_and_symbols(text):
    return re.sub(r"[\d.]+ ms|\bs\d+", "…", text)


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    script = blocks("python") + AN_OP_THAT_THE_ENGINE_LACKS
    (tmp_path / "tutorial.py").write_text(script, encoding="utf-8")
    command = [sys.executable, "tutorial.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert without_times_and_symbols(blocks("text")) in without_times_and_symbols(result.stdout)
    assert "numpy, in 1 part" in result.stdout
    assert "NumPy has no tanh" in result.stderr
