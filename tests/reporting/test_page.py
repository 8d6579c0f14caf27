import re
from html.parser import HTMLParser

from firesteel.reporting.advice import advice_for
from firesteel.reporting.measured import Measured, Spent, Work
from firesteel.reporting.page import render_page
from firesteel.reporting.records import EagerByDesign, Fallback, Recompile, Records


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.ids.add(attributes.get("id"))
        self.links.update(attributes[name] for name in ("href", "src") if name in attributes)

    def handle_data(self, data):
        self.text += data.replace("\N{MULTIPLICATION SIGN}", "x")


def test_each_line_shows_what_became_of_it(records):
    html = render_page(records, "train.py")
    lines = [Page(line).text for line in re.findall(r'<summary class="line".*?</summary>', html)]
    assert lines == [
        "2    h = x @ wleft to eager library call x3",
        "3    print('<b>')graph break x2",
        "4    return h.sin() + 1fell back fused x3",
        "(no line is known)recompiled",
    ]


def test_a_kernel_is_listed_once_with_its_code(records):
    text = Page(render_page(records, "train.py")).text
    assert text.count("define <8 x float>") == 1
    assert "launches: 2 in forward, 1 in backward" in text
    assert "capture2.00 sbuild0.75 s" in text


def test_every_link_stays_on_the_page(records):
    page = Page(render_page(records, "train.py"))
    assert page.links
    assert page.links <= {f"#{name}" for name in page.ids}


def test_the_users_text_stays_text():
    odd = '"></title></pre><script>alert(1)</script>'
    records = Records(
        [
            Fallback(odd, odd, odd, 3, odd),
            Recompile(odd, None, odd, odd, f"`{odd}`", odd),
            EagerByDesign(odd, 1, odd, odd, odd),
        ]
    )
    measured = Measured([odd], advice_for(records), {Spent((odd, 3), Work.EAGER): 1.0}, {})
    page = Page(render_page(records, odd, measured))
    assert "script" not in page.tags
    assert odd in page.text
    assert "(source not available)" in page.text


def test_an_empty_journal_says_so():
    assert "compiled nothing" in render_page(Records([]), "train.py")


def test_the_chart_has_the_slowest_line_first_and_links_to_it(records, source):
    spent = {
        Spent((source, 4), Work.KERNEL): 0.001,
        Spent((source, 1), Work.PYTHON): 0.001,
        Spent((source, 1), Work.EAGER): 0.003,
    }
    html = render_page(records, "train.py", Measured([], [], spent, {}))
    chart, page = html[html.index('<div class="chart">') :], Page(html)
    assert re.findall(r'"amount">([\d.]+ ms)', chart) == ["4.0 ms", "1.0 ms"]
    assert re.findall(r'<i class="(\w+)".*?width:(\d+)', chart) == [
        ("EAGER", "75"),
        ("PYTHON", "25"),
        ("KERNEL", "25"),
    ]
    assert page.links <= {f"#{name}" for name in page.ids}
