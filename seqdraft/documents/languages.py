"""The languages of a rewrite: the source's, to split its sentences, and the target's, for files that state theirs."""

import re
from functools import cache
from typing import Any, NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.session import Session
from seqdraft.runtime.text.tokenizer import OWN_CHOICE

TASK = re.compile(r"\btranslate\b.*?\b(?:in)?to (\w+)", re.IGNORECASE)  # as T5 is told: "translate English to German: "


class Languages(NamedTuple):
    source: str  # the splitter's code
    target: str | None  # a tag of BCP 47, if the target is known
    options: dict[str, Any]  # those for the model, which is told no language that it cannot take


def languages(session: Session, options: dict[str, Any]) -> Languages:
    """`src_lang` and `tgt_lang` may be given even for a model that takes neither."""
    text, manifest = session.text, session.bundle.manifest
    takes = {"src_lang": text.reads_language, "tgt_lang": bool(text.format.languages)}
    ours = [name for name, taken in takes.items() if not taken and options.get(name) is not None]
    for name in ours:
        if language_of(code := options[name]) is None and (name, code) != ("tgt_lang", OWN_CHOICE):
            raise OptionError(Option(name, code), " is not a language's code. Use one such as de or pt-BR.")
    source, target, prefix = (options.get(name) for name in ("src_lang", "tgt_lang", "prefix"))
    if target is None and (task := TASK.search(str(manifest.prefix if prefix is None else prefix))):
        target = codes_by_name().get(task[1].casefold())
    elif target is None:
        saved = manifest.generation.get(text.format.target_language_setting)
        target = next((code for code, token in text.format.languages.items() if token == saved), None)
    return Languages(
        language_of(text.format.source_language if source is None else source) or "en",
        language_tag(target),
        {name: value for name, value in options.items() if name not in ours},
    )


def language_of(code: object) -> str | None:
    """The splitter's code for a language that is named as `de`, `de_DE` or `deu_Latn`. None if it names none."""
    from langcodes import Language, tag_is_valid

    if not isinstance(code, str) or not tag_is_valid(code := code.strip("<>_").partition("_")[0]):
        return None
    return Language.get(code).prefer_macrolanguage().language


def language_tag(code: object) -> str | None:
    """As `language_of`, with any script or region that the code adds: `zho_Hant` is `zh-Hant`."""
    from langcodes import standardize_tag, tag_is_valid

    if (language := language_of(code)) is None:
        return None
    tag = str(code).strip("<>_").removesuffix("_XX")  # mBART's region for a language of many
    return standardize_tag(tag, macro=True) if tag_is_valid(tag) else language


@cache
def codes_by_name() -> dict[str, str]:
    """By each language's English name, in lower case."""
    from babel import Locale

    return {name.casefold(): code for code, name in Locale("en").languages.items()}
