"""The docs against the code. Run this file to write the option tables afresh."""

import re
from pathlib import Path

from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options, dashed
from kernsmith.recipes import RECIPES

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/options.md"


def row(name, option, default):
    flag = f"--{dashed(name)} {option.metavar}".strip()
    flag = f"{option.short}, {flag}".removeprefix(", ")
    variables = ", ".join(f"`{each}{'=false' * option.env_negated}`" for each in option.env)
    usual = "" if option.metavar or default is None else f" (default: {'on' if default else 'off'})"
    return f"| `{flag}` | {variables} | {option.help}{usual} |"


def rows(options):
    return [
        row(name, option, getattr(options, name, None))
        for name, option in declared(options).items()
    ]


def with_tables(page):
    common, own = rows(Options), {}
    for build, recipe in RECIPES.items():
        for line in rows(recipe.options):
            if line not in common:
                own.setdefault(line, []).append(f"`{build}`")
    head = "| Flag | Variable | Meaning |"
    tables = {
        "common": [head, "|---|---|---|", *common],
        "own": [f"| Builds {head}", "|---|---|---|---|"]
        + [f"| {', '.join(builds)} {line}" for line, builds in own.items()],
    }
    pattern = r"(?s)<!-- (common|own) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda m: "\n".join([f"<!-- {m[1]} -->", *tables[m[1]], "<!-- end -->"]), page
    )


def test_the_option_tables_are_current():
    page = PAGE.read_text()
    assert "`--bisect" in page and page == with_tables(page), f"Run python {__file__}"


def test_each_link_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_each_test_that_the_guarantee_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantee.md").read_text()))
    code = "".join(path.read_text() for path in ROOT.glob("tests/integration/**/test_*.py"))
    assert named and named <= set(re.findall(r"(?m)^def (test_\w+)", code))


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
