"""Follows a page of the manual in the current folder, as a user would. It needs no package.

python tests/manual.py docs/tutorial.md
"""

import re
import subprocess
import sys
from pathlib import Path


def blocks_of(page):
    """Returns the language and the text of each block of code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def samples_of(page):
    return [text for language, text in blocks_of(page) if language == "python"]


def follow(page):
    """Saves a sample that begins with a file's name, applies a diff to it, and runs the rest."""
    for language, text in blocks_of(page):
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            [file] = [each for each in Path().glob("*.py") if old in each.read_text()]
            file.write_text(file.read_text().replace(old, new))
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], check=True)
        elif language == "sh":
            subprocess.run(["bash", "-ec", text], check=True)


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
