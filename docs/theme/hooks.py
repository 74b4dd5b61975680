"""MkDocs hooks that make pages of the README and the examples, and run every block of Python."""

import contextlib
import io
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

from nestlap import ModelWarning

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(?:python|py)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)

plt.switch_backend("agg")
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": "medium"})


def on_files(files, config):
    """Add the pages whose text is kept outside docs/."""
    readme = re.sub(r"^!\[.*\n", "", (ROOT / "README.md").read_text(), flags=re.MULTILINE)  # its example redraws it
    pages = {
        "index.md": re.sub(r"\]\(examples/(\w+)\.py", r"](tutorials/\1.md", readme).replace("](docs/", "]("),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text(),
        **{f"tutorials/{script.stem}.md": tutorial(script) for script in ROOT.glob("examples/*.py")},
    }
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def tutorial(script):
    """The page of a script that is divided into cells by ``# %%``, with prose in those marked ``[markdown]``."""
    cells = re.findall(r"^# %%( \[markdown\])?\n(.*?)(?=^# %%|\Z)", script.read_text(), re.MULTILINE | re.DOTALL)
    parts = [
        re.sub(r"^# ?", "", text, flags=re.MULTILINE) if is_prose else f"```python\n{text.strip()}\n```\n"
        for is_prose, text in cells
    ]
    return "\n".join([*parts, f"To run this page: `python examples/{script.name}`"])


def on_page_markdown(markdown, page, config, files):
    """Run a page's blocks in order, as one module, and put what each prints and draws below it."""
    module = sys.modules["manual_page"] = types.ModuleType("manual_page")

    def with_output(block):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block[1], f"<{page.file.src_uri}>", "exec"), vars(module))
        parts = [block[0], f"```{{.text .output}}\n{printed.getvalue()}```\n" if printed.getvalue() else ""]
        for number in plt.get_fignums():
            picture, path = io.BytesIO(), f"figures/{page.file.name}-{block.start()}-{number}.png"
            plt.figure(number).savefig(picture, dpi=130)
            files.append(File.generated(config, path, content=picture.getvalue()))
            parts.append(f"![The figure that this code draws]({get_relative_url(path, page.file.src_uri)})\n")
        plt.close("all")
        return "\n".join(parts)

    # GitHub needs a bar in a table's code escaped, and MkDocs would print the backslash.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), markdown)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), warnings.catch_warnings():
        warnings.simplefilter("error", ModelWarning)
        return BLOCK.sub(with_output, markdown)
