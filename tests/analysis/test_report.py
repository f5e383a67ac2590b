from html.parser import HTMLParser
from pathlib import Path

from support.reports import HOSTILE, NAME


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_users_text_stays_text(hostile):
    page = Page("report.html")
    assert HOSTILE in page.text and NAME in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any(key in ("src", "href") or key.startswith("on") for _, attrs in page.tags for key in attrs)


def test_the_shuffle_chart_tells_file_order_from_a_shuffle(cli, recipe):
    def heights(steps):
        recipe(sources=None, source="web", steps=steps, global_batch_size=1)
        cli("report r.yaml --steps 200")
        (dots,) = (attrs["d"] for _, attrs in Page("report.html").tags if attrs.get("class") == "dots")
        return [-int(dot.split()[1]) for dot in dots.split("h0")[:-1]]

    in_order, shuffled = heights([]), heights(["shuffle"])
    assert len(in_order) == 200 and in_order == sorted(in_order)
    assert shuffled != sorted(shuffled)


def test_padding_by_collate_counts_as_waste(cli, recipe):
    recipe(steps=["shuffle", {"tokenize": "bytes"}], collate={"pad": {"pad_id": 0, "length": 200}})
    stats = cli("report r.yaml --steps 10 --json").json["stats"]
    assert stats["tokens"] + stats["padded"]["tokens"] == 10 * 8 * 200
    assert f"{stats['padded']['tokens'] / 16_000:.1%}" in Page("report.html").text


def test_many_sources_share_one_colour_past_the_largest(cli, recipe):
    recipe(sources={f"s{n}": {"from_rows": {"x": [n] * n}} for n in range(1, 21)}, steps=[])
    assert cli("report r.yaml --steps 100").code == 0
    assert "12 others" in Page("report.html").text


def test_the_documents_in_a_packed_row_are_drawn_for_each_step(cli, recipe, monkeypatch):
    monkeypatch.setattr("plait.analysis.plan._CHEAP_TOKENS", 1000)  # so that they are planned, and not read
    Path("a.txt").write_text(("x" * 62 + "\n") * 80 + ("x" * 14 + "\n") * 320)
    recipe(sources=None, source="a.txt", steps=[{"tokenize": "bytes"}, {"pack": 64}])
    assert cli("report r.yaml --steps 20 --json").lines[0]["steps_read"] == 1
    (points,) = (attrs["points"] for _, attrs in Page("report.html").tags if attrs.get("class") == "line")
    heights = [132 - float(point.split(",")[1]) for point in points.split()[::2]]  # the axis is at 132
    assert [round(height / heights[0], 2) for height in heights] == [1] * 10 + [4] * 10

    recipe(steps=["shuffle"])
    assert cli("report r.yaml --steps 20").code == 0 and "Documents in a row" not in Page("report.html").text
