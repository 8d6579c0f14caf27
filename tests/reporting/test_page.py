import re
from html.parser import HTMLParser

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
            Recompile(odd, None, odd),
            EagerByDesign(odd, 1, odd, odd, odd),
        ]
    )
    page = Page(render_page(records, odd))
    assert "script" not in page.tags
    assert odd in page.text
    assert "(source not available)" in page.text


def test_an_empty_journal_says_so():
    assert "compiled nothing" in render_page(Records([]), "train.py")
