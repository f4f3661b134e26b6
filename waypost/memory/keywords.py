"""Turns text into the terms by which memories, knowledge and tools are searched."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

# Thai, kana and Han are written without spaces, and Hangul joins its particles to the word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_LETTERS = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+"
_PIECES = re.compile(rf"([{_UNSPACED}]+)|({_LETTERS}(?:[-_./@]{_LETTERS})*)")
_JOINTS = re.compile(r"[-_./@]")
_LETTER_MEETS_DIGIT = re.compile(r"(?<=\d)(?=\D)|(?<=\D)(?=\d)")
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003134f]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_CLITICS = re.compile(r"(?<=[a-z])['’](?:s|m|d|t|re|ve|ll)\b")

_STOP_WORDS = """
a about after again all also am an and any are aren as at be because been before being both but by can could
couldn did didn do does doesn doing don during each for from had has hasn have haven having he her here hers
herself him himself his how i if in into is isn it its itself just me more most my myself no nor not of on
once only or other our ours out over own please she should so some such than that the their theirs them
themselves then there these they this those through to too until up us very was wasn we were weren what when
where which while who whom whose why will with would wouldn you your yours yourself
"""
_STOP = frozenset(_STOP_WORDS.split())
_STOP_CHARACTERS = frozenset("的了着是在我你您他她它们吗呢吧啊呀么什哪谁怎这那个些和与也都就还很有请一不对把被给叫只")

# Stemming does not join irregular forms, but "What did I buy?" should find "I bought a bike".
_IRREGULAR_FORMS = """
become:became begin:began,begun break:broke,broken bring:brought build:built buy:bought catch:caught
child:children choose:chose,chosen come:came draw:drew,drawn drink:drank drive:drove,driven eat:ate,eaten
fall:fell feel:felt find:found fly:flew,flown foot:feet forget:forgot,forgotten get:got,gotten give:gave,given
go:went,gone,goes grow:grew,grown hear:heard hold:held keep:kept know:knew,known lead:led lose:lost make:made
man:men meet:met pay:paid ride:rode run:ran say:said see:saw,seen sell:sold send:sent sing:sang,sung
sleep:slept speak:spoke,spoken spend:spent swim:swam take:took,taken teach:taught tell:told think:thought
throw:threw tooth:teeth wear:wore,worn win:won woman:women write:wrote,written
"""
_BASE_FORM = {
    form: entry.partition(":")[0] for entry in _IRREGULAR_FORMS.split() for form in entry.partition(":")[2].split(",")
}
_stemmer = SnowballStemmer("english")

# These help to order results, but "I'd like a refund" is not about "Likes tea".
_COMMON_WORDS = """
like want need know get make go take give tell say ask think help use let see look show try thing good new
one time today now user assistant thanks hello hi hey yes ok okay really much many
"""
_COMMON = frozenset(map(_stemmer.stem_word, _COMMON_WORDS.split()))
_COMMON_CHINESE = re.compile("你好|您好|谢谢|用户|知道|可以|告诉|觉得|需要|现在|今天|最近|一下|为什么|帮我|我想|我要")


def fold(text: str) -> str:
    """The text without differences of case, width or accents, and with Chinese in simplified characters."""
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))).lower()
    return _HAN.sub(lambda run: _simplifier()(run[0]), text)


@cache
def _simplifier() -> Callable[[str], str]:
    from opencc import OpenCC

    # Not "tw2s", which would also change text that is simplified already: 什么 to 什幺.
    return OpenCC("t2s").convert


def terms(text: str) -> list[str]:
    """English stems, Chinese characters and their pairs, and codes such as XR-2041 or iPhone15 whole and in parts."""
    found: list[str] = []
    for run, word in _PIECES.findall(_CLITICS.sub("", fold(text))):
        if run:
            found += (each for each in run if each not in _STOP_CHARACTERS)
            pairs = (run[at : at + 2] for at in range(len(run) - 1))
            found += (pair for pair in pairs if not _STOP_CHARACTERS.issuperset(pair))
        else:
            found += _word_terms(word)
    return found


def significant_terms(text: str) -> set[str]:
    """The terms whose match alone shows that a text is on the subject.

    Unrelated Chinese texts share characters by chance, so one counts only where it stands as a word.
    """
    spaced = "".join(" " if each in _STOP_CHARACTERS else each for each in _COMMON_CHINESE.sub(" ", text))
    alone = {run for run, _ in _PIECES.findall(spaced) if len(run) == 1}
    found = {term for term in terms(spaced) if len(term) > 1} | alone
    return found - _COMMON or found


@lru_cache(maxsize=50_000)
def _word_terms(word: str) -> tuple[str, ...]:
    parts: list[str] = []
    for part in _JOINTS.split(word):
        pieces = _LETTER_MEETS_DIGIT.split(part)
        # iPhone15Pro has three pieces. A word with more is probably an id or a hash, whose pieces match by chance.
        parts += pieces if len(pieces) <= 3 else [part]
    stems = tuple(_stemmer.stem_word(_BASE_FORM.get(part, part)) for part in parts if part not in _STOP)
    # A code inside an address or a path is found whole too, as b2b is in b2b-sales.
    codes = (part for part in _JOINTS.split(word) if part not in parts)
    return (*stems, *dict.fromkeys([*codes, "".join(parts)])) if len(parts) > 1 else stems
