"""Text in a table that a spreadsheet must not take for anything else."""

import re

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_CONVERTED = re.compile(
    # A formula, an error value, a signed number, money, or an id that has our mark already.
    r"\W.*"
    # 007, 2310009E13, 1-2, 12:30, 5% and 2024-01-02T03:04.
    r"|\d[\d\W]*(?:[et][\d\W]+)?z?"
    # The genes SEPT2 and MARCH1 are the best-known victims.
    rf"|{_MONTH}\W?\d[\d\W]*|\d[\d\W]*(?:{_MONTH}[\d\W]*|[ap]m)"
    r"|true|false",
    re.IGNORECASE | re.DOTALL,
)


def as_text(value: str) -> str:
    """With an apostrophe in front, if it would otherwise become a formula, number or date."""
    return f"'{value}" if _CONVERTED.fullmatch(value) else value


def quoted(value: str) -> str:
    """As the csv module would, and also for a semicolon, at which many locales split a line."""
    return '"' + value.replace('"', '""') + '"' if re.search(r'[",;\s]', value) else value
