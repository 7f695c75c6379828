"""The generated parts of a page: what stands between `<!-- name -->` and `<!-- end -->`."""

import re


def filled(page, name, text):
    block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    content, found = block.subn(lambda _: text, page.read_text(), count=1)
    assert found, f"{page} has no block called {name}"
    return content


def fill(page, name, text):
    page.write_text(filled(page, name, text))


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
