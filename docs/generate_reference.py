"""Rewrites the tables of settings in reference.md from their declarations: python docs/generate_reference.py"""

import math
import re
from pathlib import Path

from loopserve import SamplingParams
from loopserve.config import EngineConfig
from loopserve.server.settings import ServerSettings
from loopserve.settings import declared

PAGE = Path(__file__).with_name("reference.md")
CLASSES = {owner.__name__: owner for owner in (EngineConfig, SamplingParams, ServerSettings)}
GENERATED = re.compile(r"(<!-- generate_reference\.py: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float) -> str:
    """The limits of integer types are shown as powers of two, such as 2^31 - 1."""
    for power in (31, 63, 64):
        if value == 2**power - 1:
            return f"2^{power} - 1"
        if value == -(2**power):
            return f"-2^{power}"
    return f"{int(value):,}" if value == int(value) else str(value)


def numeric_range(low: float, high: float, excludes_low: bool) -> str:
    if math.isinf(low):
        return "" if math.isinf(high) else f"Up to {number(high)}"
    if math.isinf(high):
        return f"Above {number(low)}" if excludes_low else f"{number(low)} or more"
    return f"Above {number(low)}, up to {number(high)}" if excludes_low else f"{number(low)} to {number(high)}"


def table(owner: type) -> str:
    defaults = owner()
    rows = []
    for name, (setting, _, _) in declared(owner).items():
        default = repr(getattr(defaults, name)).replace("'", '"')
        choices = ", ".join(f"`{choice}`" for choice in setting.choices or ())
        allowed = choices or numeric_range(setting.low, setting.high, setting.above)
        rows.append([f"`{name}`", f"`{default}`", allowed, re.sub(r"([|*<])", r"\\\1", setting.help)])
    header = ["Name", "Default", "Range", "Meaning"]
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = ["| " + " | ".join(row[index] for index in columns) + " |\n" for row in (header, *rows)]
    return lines[0] + "|---" * len(columns) + "|\n" + "".join(lines[1:])


def with_tables(text: str) -> str:
    """Replaces what stands between each pair of marker comments."""
    return GENERATED.sub(lambda match: f"{match[1]}\n{table(CLASSES[match[2]])}\n{match[3]}", text)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
