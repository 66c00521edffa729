"""Convert text to ASCII LaTeX that compiles under pdfLaTeX, XeLaTeX and LuaLaTeX without any package."""

from __future__ import annotations

import re
import unicodedata
from itertools import groupby


def _create_commands(template: str, entries: str) -> dict[str, str]:
    """Return LaTeX by character. Each word of `entries` is a character, followed by its value for `template`."""
    return {entry[0]: template % entry[1:] for entry in entries.split()}


_MATH_COMMANDS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho ςvarsigma "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ϵepsilon ϑvartheta ϕphi ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi "
    "ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega ∆Delta ±pm ∓mp ×times ÷div ·cdot ⋅cdot ∙cdot ∗ast ≤leq ≥geq ≠neq ≈approx ∼sim "
    "≡equiv ≪ll ≫gg ∝propto ∞infty √surd ∂partial ∇nabla ∑sum ∏prod ∫int ∈in ∩cap ∪cup ∅emptyset ∧wedge ∨vee ¬neg "
    "→rightarrow ←leftarrow ↔leftrightarrow ↑uparrow ↓downarrow ⇒Rightarrow ℓell ⊙odot ⊕oplus ⊥perp"
)
_TEXT_COMMANDS = (
    "\\textbackslash ~textasciitilde ^textasciicircum `textasciigrave <textless >textgreater |textbar "
    "°textdegree ‰textperthousand ‱textpertenthousand €texteuro £pounds ¥textyen ¢textcent §S ¶P ©textcopyright "
    "®textregistered ™texttrademark †dag ‡ddag •textbullet …dots –textendash —textemdash ‘textquoteleft "
    "’textquoteright “textquotedblleft ”textquotedblright ¡textexclamdown ¿textquestiondown ´textasciiacute "
    "ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi"
)
_CHARACTERS = {
    **_create_commands(r"\ensuremath{\%s}", _MATH_COMMANDS),
    **_create_commands(r"\%s{}", _TEXT_COMMANDS),
    **_create_commands("%s", "ΑA ΒB ΕE ΖZ ΗH ΙI ΚK ΜM ΝN ΟO ΡP ΤT ΧX οo ⁄/ ∕/ ‐-{} ʼ' ʻ`{}"),
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # a preceding line break would parse them as arguments
    '"': r'\texttt{"}',
    "-": "-{}",
    "−": r"\ensuremath{-}",
    "′": r"\ensuremath{'}",
    "˚": r"\textdegree{}",
}
_ACCENTS = {
    unicodedata.lookup(f"COMBINING {name}"): command
    for name, command in {
        "GRAVE ACCENT": "`",
        "ACUTE ACCENT": "'",
        "CIRCUMFLEX ACCENT": "^",
        "TILDE": "~",
        "MACRON": "=",
        "BREVE": "u",
        "DOT ABOVE": ".",
        "DIAERESIS": '"',
        "RING ABOVE": "r",
        "DOUBLE ACUTE ACCENT": "H",
        "CARON": "v",
        "DOT BELOW": "d",
        "COMMA BELOW": "textcommabelow",
        "CEDILLA": "c",
        "MACRON BELOW": "b",
    }.items()
}
# The math-mode equivalent of each accent that is set above its letter.
_MATH_ACCENTS = _create_commands("%s", "`grave 'acute ^hat ~tilde =bar ubreve .dot \"ddot rmathring Hddot vcheck")
_ENSUREMATH = r"\ensuremath"
# Substitutes for characters that pdfLaTeX's default font encoding, OT1, lacks.
_SUBSTITUTES = _create_commands("%s", "ðd ÐD đd ĐD þth ÞTh ħh ĦH ŋng ŊNg «``{} »''{} „,,")
_SCRIPT_COMMANDS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}
_LETTER_WITH_MARKS = re.compile(r".[\u0300-\u036f]*", re.DOTALL)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally."""
    parts = []
    graphemes = _LETTER_WITH_MARKS.findall(unicodedata.normalize("NFC", text))
    for command, group in groupby(graphemes, _get_script_command):
        if command:
            parts.append(f"{command}{{{escape_latex(unicodedata.normalize('NFKC', ''.join(group)))}}}")
        else:
            parts.extend(map(_escape_grapheme, group))
    return "".join(parts)


def _get_script_command(grapheme: str) -> str | None:
    """Return the command that raises or lowers `grapheme`, if it is a superscript or a subscript."""
    decomposition_tag = unicodedata.decomposition(grapheme[0]).partition(" ")[0]
    return _SCRIPT_COMMANDS.get(decomposition_tag)


def _escape_grapheme(grapheme: str) -> str:
    """Return LaTeX for one character and its combining marks."""
    if grapheme in _CHARACTERS:
        return _CHARACTERS[grapheme]
    if grapheme.isascii():
        return grapheme
    if unicodedata.decomposition(grapheme[0]).startswith("<fraction>"):
        return r"\," + escape_latex(unicodedata.normalize("NFKC", grapheme))  # 1½ must not read as 11/2
    if (compatible := unicodedata.normalize("NFKC", grapheme)) != grapheme:
        return escape_latex(compatible)
    letter, *marks = list(unicodedata.normalize("NFD", grapheme))
    if not (letter.isascii() or letter in _CHARACTERS):
        code_points = "".join(f"[U+{ord(character):04X}]" for character in grapheme)
        return _select_by_engine(grapheme, _SUBSTITUTES.get(grapheme, code_points))
    return _apply_accents(grapheme, _CHARACTERS.get(letter, letter), marks)


def _apply_accents(grapheme: str, latex: str, marks: list[str]) -> str:
    """Return the letter `latex` with the combining `marks` of `grapheme`. pdfLaTeX can set only one above it."""
    accents = [_ACCENTS[mark] for mark in marks if mark in _ACCENTS]
    above = [accent for accent in accents if accent in _MATH_ACCENTS][:1]
    below = [accent for accent in accents if accent not in _MATH_ACCENTS]
    if above and latex.startswith(_ENSUREMATH):
        latex = rf"\ensuremath{{\{_MATH_ACCENTS[above[0]]}{latex.removeprefix(_ENSUREMATH)}}}"
    elif above:
        dotless = f"\\{latex}" if latex in ("i", "j") else latex
        latex = f"\\{above[0]}{{{dotless}}}"
    for accent in below:
        latex = f"\\{accent}{{{latex}}}"
    return latex if len(above) + len(below) == len(marks) else _select_by_engine(grapheme, latex)


def _select_by_engine(grapheme: str, substitute: str) -> str:
    """Return LaTeX that gives `grapheme` under XeLaTeX and LuaLaTeX, and `substitute` under pdfLaTeX."""
    symbols = "".join(rf"\symbol{{{ord(character)}}}" for character in grapheme)
    return rf"\ifdefined\Uchar{symbols}\else {substitute}\fi{{}}"
