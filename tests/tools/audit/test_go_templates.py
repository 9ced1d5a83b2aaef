"""The template interpreter's output and limits."""

from pathlib import Path

import pytest

from poolwarden.tools.audit.deployments.charts import interpreter
from poolwarden.tools.audit.deployments.charts.syntax import parse_template
from poolwarden.tools.audit.deployments.charts.values import is_unresolved, parse_values
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.common.errors import InputError

VALUES = """
count: 3
zero: "0"
items: [a, b, c]
map: {b: 2, a: {x: "one\\ntwo\\n"}}
text: "{{ .count }}"
"""
CASES = [
    ("{{ with.map }}{{ .b }}{{ end }}", "2"),
    ("a {{- /* }} */ -}} b {{- .count -}} \n c", "ab3c"),
    ('{{ "}}" }}{{ `a\\n` }}{{ "\\x41\\t" }}{{ -3 }}{{ .missing }}', "}}a\\nA\t-3"),
    ("{{ if .missing }}a{{ else if .zero }}b{{ else }}c{{ end }}", "b"),
    ("{{ with .map }}{{ .b }}{{ $.count }}{{ end }}{{ with .no }}a{{ else }}b{{ end }}", "23b"),
    ("{{ range $k, $v := .map }}{{ $k }}{{ end }}{{ range .no }}{{ else }}!{{ end }}", "ab!"),
    ('{{ range .items }}{{ if eq . "b" }}{{ continue }}{{ end }}{{ . }}{{ end }}', "ac"),
    ("{{ range $i, $_ := .items }}{{ if $i }}{{ break }}{{ end }}{{ . }}{{ end }}", "a"),
    ("{{ $a := 1 }}{{ if 1 }}{{ $a = 2 }}{{ $a := 3 }}{{ end }}{{ $a }}", "2"),
    (
        '{{ define "a" }}{{ $ }}{{ end }}{{ template "a" 3 }}{{ block "b" 4 }}{{ . }}{{ end }}',
        "34",
    ),
    ("{{ tpl .text . }}{{ (.map).b }}{{ (.no).b }}{{ or .no 0 5 }}{{ and 1 0 .no.b }}", "3250"),
    ('{{ printf "%s-%03d-%q-%v" "a" 7 "b" .count }}{{ print 1 2 "x" }}', 'a-007-"b"-31 2x'),
    ("{{ mul .count 2 | add1 }} {{ div 7 2 }} {{ max 1 .count }} {{ divf 7 2 | ceil }}", "7 3 3 4"),
    ("{{ toYaml .map }}", "a:\n  x: |\n    one\n    two\nb: 2"),
    ('{{ merge (dict "b" 5) .map | toJson }}', '{"a":{"x":"one\\ntwo\\n"},"b":5}'),
    ('{{ dig "a" "y" 6 .map }}{{ index .items 1 }}{{ (fromYaml "k: 1").k }}', "6b1"),
    ('{{ kindIs "float64" .count }} {{ semverCompare ">=1.19-0" "v1.35.0" }}', "true true"),
    ('{{ regexReplaceAll "(a+)b" "aab" "${1}c" }}{{ without .items "a" | join "," }}', "aacb,c"),
]


def render_text(text):
    template = parse_template(text, Location("template"))
    values = parse_values(VALUES, Path("values.yaml"))[0]
    return interpreter.Interpreter(template.definitions).render_template(template.body, values)


@pytest.mark.parametrize(("text", "expected_output"), CASES)
def test_template_renders_expected_output(text, expected_output):
    assert render_text(text) == expected_output


@pytest.mark.parametrize(
    "text",
    [
        "{{ futureFunction 1 | int | add 2 }}",
        '{{ (include "missing" . | fromYaml).count }}',
        '{{ required "set it" .missing }}',
        "{{ .missing.key }}",
        "{{ div 1 0 }}",
        "{{ $a := list }}{{ range 90 }}{{ $a = list $a $a }}{{ end }}{{ dict $a 1 }}",
        '{{ $a := 1 }}{{ if include "missing" . }}{{ $a = 2 }}{{ end }}{{ $a }}',
        '{{ regexMatch "(a+)+$" (print (repeat 50 "a") "!") }}',
    ],
)
def test_undetermined_value_is_unresolved(text):
    assert is_unresolved(render_text(text))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{{ range 1000000000 }}{{ end }}", "steps"),
        ("{{ $a := list }}{{ range 90 }}{{ $a = list $a $a }}{{ end }}{{ toYaml $a }}", "steps"),
        ('{{ $a := dict }}{{ set $a "a" $a }}', "steps"),
        ('{{ $a := "a" }}{{ range 90 }}{{ $a = print $a $a }}{{ end }}', "steps"),
        ('{{ repeat 1000000000 "a" }}', "characters"),
        ("{{ until 1000000000 }}", "characters"),
        ("{{ (1 }}", "not a valid"),
        ("{{ end }}", "not a valid"),
        ('{{ "a }}', "not a valid"),
        ("{{/* a", "not a valid"),
    ],
)
def test_invalid_or_unbounded_template_raises_input_error(monkeypatch, text, expected_message):
    monkeypatch.setattr(interpreter, "MAX_STEPS", 5000)
    with pytest.raises(InputError, match=expected_message):
        render_text(text)
