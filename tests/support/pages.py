"""Made-up logs, and what a report's page shows of them."""

import json

import lxml.html
import pytest

import drivetrain
from tests.support.paths import ROOT

SAVED = ROOT / "tests" / "saved" / "format-2" / "run"


def append(path, lines):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def steps(numbers, **more):
    return [{"step": n, "loss": 9 / n, "grad_norm": 1.0, "lr": 0.1, "tokens": 8, "seconds": 2} | more for n in numbers]


class Page:
    def __init__(self, *runs, output=None):
        self.root = lxml.html.parse(drivetrain.report(*runs, output=output)).getroot()
        self.tiles = {tile[0].text: [tile[1].text, tile[2].text] for tile in self.root.xpath("//dl/div")}
        self.notes = [note.text for note in self.root.xpath("//header/p[contains(@class, 'note')]")]
        self.status = self.root.findtext(".//h1/span")

    def plots(self, section="training"):
        charts = map(json.loads, self.root.xpath(f"//*[@id='{section}']//script/text()"))
        return {c["title"]: {t["name"]: list(zip(t["x"], t["y"], strict=True)) for t in c["traces"]} for c in charts}

    def rows(self, section):
        rows = self.root.xpath(f"//*[@id='{section}']//tr")
        return [[cell.text_content().strip() for cell in row] for row in rows]

    def text(self, section):
        return " ".join(self.root.get_element_by_id(section).text_content().split())


def points(lines, value):
    assert lines
    return [(line["step"], pytest.approx(value(line), rel=1e-5)) for line in lines]
