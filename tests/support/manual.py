"""The recipes of the manual, so that tests run them as they are printed."""

import re
from pathlib import Path

RECIPES = Path(__file__).parents[2] / "docs/recipes.md"


def printed(language):
    """The page's code blocks in that language."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", RECIPES.read_text())


def filled_in(program, language, folder):
    """A copy of the program in `folder`, with block N in place of each `// RECIPE N`."""
    text = program.read_text()
    for number, block in enumerate(printed(language)):
        assert f"// RECIPE {number}" in text, f"{program.name} does not run this:\n{block}"
        text = text.replace(f"// RECIPE {number}", block)
    (folder / program.name).write_text(text)
    return folder / program.name
