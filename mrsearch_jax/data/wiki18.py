"""How wiki-18 writes a passage. It kept the CSV quoting of DPR's titles, doubled inner quotes included."""


def contents(title: str, text: str) -> str:
    """What the published vectors encode, and what Search-R1's servers send."""
    return '"' + title.replace('"', '""') + f'"\n{text}'


def title_and_text(contents: str, title: str = "") -> tuple[str, str]:
    """The first line is the title, unless another is known, or the line is unquoted and nothing follows it."""
    head, newline, rest = contents.partition("\n")
    name = unquoted(head := head.strip())
    is_title = newline and (name == title if title else rest.strip() or name != head)
    return (name, rest) if is_title else (title, contents)


def unquoted(title: str) -> str:
    return title[1:-1].replace('""', '"') if len(title) > 1 and title[0] == title[-1] == '"' else title
