"""This module writes a comparison as one HTML file that needs no other, and runs no script."""

from collections.abc import Sequence

import jinja2

from nirflow.storage.errors import TargetError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.tasks.compare.results import Comparison
from nirflow.tasks.compare.tables import remarks, tables

_GENERATOR = b'<meta name="generator" content="nirflow">'
_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta name="generator" content="nirflow">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ comparison.a }} against {{ comparison.b }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: white; max-width: 1000px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em; margin-bottom: .3em }
.b { color: #c2410c }
li:first-child { font-weight: 600 }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #e5e7eb; text-align: right; white-space: nowrap }
tr > :first-child, tr > :last-child { text-align: left }
tr > :last-child { white-space: normal; min-width: 12em }
img { max-width: 100%; margin-top: 1em }
</style>
<h1>Two recordings compared</h1>
<p><b>A</b> {{ comparison.a }}<br><span class="b"><b>B</b> {{ comparison.b }}</span></p>
<ul>{% for line in remarks %}<li>{{ line }}</li>{% endfor %}</ul>
{% for table in tables %}<div class="table"><table>
<tr>{% for cell in table[0] %}<th scope="col">{{ cell }}</th>{% endfor %}</tr>
{% for row in table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% endfor %}
<p>Missing spikes (-) are only in A, and extra ones (+) only in B. The score is matched / (matched + missing + extra).
The lag is the steps by which B is later. For a signal, B is about gain × A + offset.</p>
{% for url in pictures %}<img src="{{ url }}" alt="A and B overlaid">
{% endfor %}</html>
"""


def check_target(target: Location) -> None:
    """Refuse a target that is no HTML file, or that holds anything but an earlier comparison."""
    if not target.name.lower().endswith((".html", ".htm")):
        raise UsageError("the page's name must end in .html", target)
    with naming(target):
        if (present := target.read_if_there()) and _GENERATOR not in present[:200]:
            raise TargetError("this is some other page; remove it, or choose another name", target)


def save(comparison: Comparison, pictures: Sequence[str], target: Location) -> None:
    parts = {"comparison": comparison, "remarks": remarks(comparison), "tables": tables(comparison)}
    text = jinja2.Template(_TEMPLATE, autoescape=True).render(parts, pictures=pictures)
    with naming(target):
        target.volume.make_folder(target.parent.path, parents=True)
        target.volume.replace(target.path, [text.encode(errors="backslashreplace")], target.parent.path)
