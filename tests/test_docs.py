import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}


def test_the_reference_is_what_the_code_says():
    """In a new process, as other tests add roles and converters."""
    command = [sys.executable, "-X", "utf8", "-m", "docs.make_reference"]
    made = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert made.stdout == PAGES[ROOT / "docs" / "reference.md"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", PAGES[page], flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_and_every_named_source_file_exists():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
        for file in re.findall(r"`([\w/]+/\w+\.(?:py|cpp))`", text):
            if not any((folder / file).exists() for folder in (ROOT, ROOT / "qfx")):
                broken.append((page.name, file))
    assert broken == []


@torch.no_grad()
def test_the_readmes_first_example_runs():
    code = re.search(r"```python\n(.*?)```", PAGES[ROOT / "README.md"], flags=re.DOTALL)[1]
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    ).eval()
    scope = {"model": model, "batches": [torch.randn(4, 3, 8, 8) for _ in range(4)]}
    exec(code, scope)
    x = scope["batches"][0]
    torch.testing.assert_close(scope["fast"](x), model(x), atol=0.05, rtol=0)
