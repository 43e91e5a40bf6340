"""A tiny tokenizer of bytes, and chat templates for it."""

import pytest

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

TOOLS = "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
HEADER = "{% for m in messages %}<turn>{{ m.role }}:"
BODY = "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<end>"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = TOOLS + HEADER + BODY + PROMPT
MARKED = PLAIN.replace(
    BODY,
    f"{{% if m.role == 'assistant' %}}{{% generation %}}{BODY}{{% endgeneration %}}"
    f"{{% else %}}{BODY}{{% endif %}}",
)
CLOSED = PLAIN + "{% if not add_generation_prompt %}</s>{% endif %}"


def tiny_tokenizer(template=PLAIN, around="<s> $A", **special):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = ["<s>", "</s>", "<turn>", "<end>", *letters, "Ġw"]
    model = tokenizers.models.BPE({name: at for at, name in enumerate(names)}, [("Ġ", "w")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(names[:4])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        around, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", **special}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **special
    )
