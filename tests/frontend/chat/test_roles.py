import pytest

from sdcp.frontend.chat.roles import fit_roles
from sdcp.frontend.request import Message
from sdcp.models import Tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, save_tokenizer

ROLES = ["system", "user", "user", "assistant", "system", "user"]
MESSAGES = [Message(role, str(at)) for at, role in enumerate(ROLES)]
REFUSING = "{% for m in messages %}{% if not loop.first and RULE %}{{ raise_exception('no') }}"


@pytest.mark.parametrize(
    ("refused", "texts"),
    [
        ("false", ["0", "1", "2", "3", "4", "5"]),
        ("m.role == 'system'", ["0", "1", "2", "3", "4\n5"]),
        ("m.role in ('system', loop.previtem.role)", ["0", "1\n2", "3", "4\n5"]),
    ],
)
def test_only_what_a_template_would_refuse_is_joined(tmp_path, refused, texts):
    save_tokenizer(tmp_path)
    template = REFUSING.replace("RULE", refused) + "{% endif %}{% endfor %}" + CHAT_TEMPLATE
    tokenizer = Tokenizer.load(tmp_path, template)
    fitted = fit_roles(MESSAGES, tokenizer)
    assert [message.content for message in fitted] == texts
    assert tokenizer.render_chat([message._asdict() for message in fitted])
