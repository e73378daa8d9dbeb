"""Templates come from strangers."""

import pytest

from fakmodels.text.sandbox import SandboxedTemplate

CHAT = [{"role": "user", "content": "hi"}]
GROW = "{%% set n = namespace(v=%s) %%}{%% for _ in range(28) %%}{%% set n.v = %s %%}{%% endfor %%}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__ }}",
        "{{ messages | attr('__class__') }}",
        "{{ raise_exception.__globals__ }}",
        "{{ '{0.__class__}'.format(messages) }}",
        "{{ messages.append(1) }}",
        "{% include 'tokenizer.json' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ 'a' * 300000000 }}",
        "{{ 9 ** 99999 }}",
        "{{ 'a' | center(300000000) }}",
        "{{ 'a'.ljust(300000000) }}",
        "{{ '%300000000d' % 1 }}",
        "{{ [1] | tojson(indent=300000000) }}",
        "{% set s = 'a' * 20000 %}{{ s.replace('a', s) }}",
        "{% set s = 'a' * 20000 %}{{ s | join(s) }}",
        "{% set s = 'a' * 20000 %}{% set t %}{% for _ in s %}{{ s }}{% endfor %}{% endset %}",
        GROW % ("'a'", "n.v ~ n.v"),
        GROW % ("'a'", "n.v + n.v"),
        GROW % ("'a' * 999", "[n.v, n.v]"),
        GROW % ("3", "n.v * n.v"),
        "{% if %}",
        "",
        pytest.param("a" * 200_001, id="long"),
    ],
)
def test_hostile_templates_are_refused(with_template, source):
    tokenizer = with_template(source)
    with pytest.raises(ValueError, match="the chat template"):
        tokenizer.render_chat(CHAT)


def test_a_broken_template_leaves_plain_text_working(with_template):
    tokenizer = with_template("{% if %}")
    assert tokenizer.end_of_turn_ids == (tokenizer.eos_id,)
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"


def test_ordinary_jinja_works(with_template):
    source = """{% for key, value in messages[0].items() %}
      {% generation %}{{ key ~ '=' ~ value | replace('i', 'o') }} {% endgeneration %}
      {% if loop.index % 2 == 0 %}{% break %}{% endif %}
{% endfor %}{{ '-' * 2 }}{{ messages | map(attribute='role') | join(',') }}{{ {'b': 'é<', 'a': (1, 2)} | tojson }}"""
    assert with_template(source).render_chat(CHAT) == 'role=user content=ho --user{"b": "é<", "a": [1, 2]}'


@pytest.mark.parametrize("style", ["qwen3", "gpt-oss"])
def test_a_chat_of_a_million_tokens_fits_the_budget(tokenizers, style):
    chat = [{"role": role, "content": "word " * 400} for role in ("user", "assistant") * 1000]
    assert tokenizers[style].render_chat(chat).count("word") == 800_000


def test_a_long_agents_chat_fits_the_budget(with_template):
    """gpt-oss's template looks through the rest of the chat at each call. This one is charged alike, but is quick."""
    scan = "{% for later in messages[loop.index :] %}{% break %}{% endfor %}"
    source = "{% for m in messages %}{% if loop.index is odd %}" + scan + ".{% endif %}{% endfor %}"
    tokenizer = with_template(source)
    assert tokenizer.render_chat(CHAT * 4096) == "." * 2048
    with pytest.raises(ValueError, match="4,097 messages, past the limit of 4,096"):
        tokenizer.render_chat(CHAT * 4097)


@pytest.mark.parametrize("body", ["{% if not n.done %}SET{% endif %}", "{% if n.done %}{% else %}SET{% endif %}"])
def test_a_loop_that_waits_on_a_flag_stops(with_template, body):
    seen = []

    class Counted(set):
        def __iter__(self):
            return (seen.append(number) or number for number in range(100))

    loop = body.replace("SET", "{{ i }}{% set n.done = i == 2 %}")
    source = "{% set n = namespace(done=false) %}{% for i in numbers %}" + loop + "{% endfor %}"
    assert SandboxedTemplate(source).render({"messages": [], "numbers": Counted()}) == "012"
    assert seen == [0, 1, 2, 3]


def test_a_loop_that_tests_its_own_items_goes_on(with_template):
    source = "{% for m in messages %}{% if not m.content %}.{% endif %}{% endfor %}"
    assert with_template(source).render_chat([*CHAT, {"role": "user", "content": ""}]) == "."


def test_deep_nesting_is_refused(tokenizers):
    schema = {}
    for _ in range(2000):
        schema = {"items": schema}
    with pytest.raises(ValueError, match="nested more than 200"):
        tokenizers["qwen3"].render_chat(CHAT, tools=[{"name": "f", "parameters": schema}])
