"""Reads a page as a person would."""

import re


def texts(page, selector):
    return page.evaluate("s => [...document.querySelectorAll(s)].map(node => node.textContent)", selector)


def cells(page, table):
    """Without the small print."""
    script = """s => [...document.querySelectorAll(s)].map(row => [...row.cells].map(
        cell => [...cell.childNodes].filter(n => n.nodeName != 'SMALL').map(n => n.textContent).join('')))"""
    return page.evaluate(script, f"{table} tbody tr")


def listed(page):
    return "".join(question.split()[1][0] for question in texts(page, ".question"))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def drawn(page, selector):
    """The commands of each path in the curves, and its values, read back through the chart's own axis."""
    attributes = "s => [...document.querySelectorAll(s)].map(n => n.getAttribute('y1') ?? n.getAttribute('d'))"
    bottom, *_, top = map(float, page.evaluate(attributes, "#curves .grid"))
    low, *_, high = map(float, texts(page, "#curves text[text-anchor=end]"))
    paths = [re.findall(r"([ML])\S+ ([\d.]+)", path) for path in page.evaluate(attributes, f"#curves {selector}")]
    return [
        (
            "".join(command for command, _ in path),
            [low + (high - low) * (float(y) - bottom) / (top - bottom) for _, y in path],
        )
        for path in paths
    ]
