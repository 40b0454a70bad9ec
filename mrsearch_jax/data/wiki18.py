"""How wiki-18 writes a passage. It kept the CSV quoting of DPR's titles, doubled inner quotes included."""


def contents(title: str, text: str) -> str:
    """What the published vectors encode, and what Search-R1's servers send."""
    return '"' + title.replace('"', '""') + f'"\n{text}'


def unquoted(title: str) -> str:
    return title[1:-1].replace('""', '"') if len(title) > 1 and title[0] == title[-1] == '"' else title
