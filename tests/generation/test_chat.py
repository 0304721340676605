from datetime import datetime

import pytest

from onnxcl import InputError, ModelError
from onnxcl.generation.chat import ChatTemplate
from onnxcl.generation.folder import Folder
from tests.generation.tiny import make_folder

MESSAGES = [{"role": "user", "content": "<é> & {{ 1 }}"}, {"role": "assistant", "content": "b"}]
TEMPLATES = {
    "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ add_generation_prompt }}{{ tools is none }}": "<s></s>TrueTrue",
    "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.role }}\n{% endfor %}": "user\n",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é> & {{ 1 }}"}',
    "{{ [1] | tojson(indent=1) }}": "[\n 1\n]",
    "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}": "21",
    "{% set n = namespace(x=0) %}{% for m in messages %}{% set n.x = n.x + 1 %}{% endfor %}{{ n.x }}": "2",
}


def render(path, template):
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": None, "chat_template": template}
    return ChatTemplate(Folder(make_folder(path, tokenizer_config=settings), None)).render(MESSAGES)


@pytest.mark.parametrize("template", TEMPLATES)
def test_templates_have_what_transformers_gives_them(template, tmp_path):
    assert render(tmp_path, template) == TEMPLATES[template]


@pytest.mark.slow
def test_transformers_renders_the_same():
    from transformers import PreTrainedTokenizerFast

    from tests.generation.tiny import tokenizer

    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer(), bos_token="<s>", eos_token="</s>")
    for template, expected in TEMPLATES.items():
        text = theirs.apply_chat_template(MESSAGES, chat_template=template, tokenize=False, add_generation_prompt=True)
        assert text == expected


def test_a_template_can_tell_the_date(tmp_path):
    before, year = datetime.now().year, int(render(tmp_path, "{{ strftime_now('%Y') }}"))
    assert before <= year <= datetime.now().year


def test_the_default_of_several_templates_is_taken(tmp_path):
    assert render(tmp_path, [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]) == "b"


@pytest.mark.parametrize(
    ("template", "kind", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
        ("\n{% if %}", ModelError, "invalid in line 2"),
        ("{{ messages.pop() }}", ModelError, "not allowed"),
        ("{{ strftime_now.__globals__.keys() }}", ModelError, "not allowed"),
    ],
)
def test_a_template_that_fails_says_why(template, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        render(tmp_path, template)
