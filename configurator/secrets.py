"""Detects passwords and tokens, which must stay out of recipes and job files."""

import re
from collections.abc import Mapping, Sequence

# Stored recipes passed this check, so it may only get narrower.
_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_KEY|ACCESS_KEY)($|_)", re.I)

# A bare "token" or "key" ends too many harmless names, such as --eos-token and --json-key.
_NAME = (
    r"(?:(?:hf|hub|auth|access|api|session|secret|private|wandb|github)[-_.]?(?:token|key)"
    r"|password|passwd|secret|(?<![\w.-])(?:--)?token)"
)
# Not the next flag, a switch's value, or a variable that is read when the job starts.
_VALUE = r"""["']?(?!(?:true|false|null|none)\b)[^-$\s"',]"""
_FORMS = (
    rf"(?i:{_NAME}={_VALUE})",
    rf"(?i:(?<!\S)(?=-)\S{{0,60}}?{_NAME} {_VALUE})",
    r"://[^\s/:@]{0,200}:(?!\$)[^\s/@]{1,500}@",  # a URL's password
    r"(?i:[?&](?:sig|x-amz-signature|\w{0,40}(?:token|key))=[^$\s])",  # or its signature
    r"\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{30}",  # Hugging Face, GitHub
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"(?<![\w./-])(?:sk|xox[bp])-[\w-]{30}",  # OpenAI and others, Slack
)
_SECRET = re.compile("|".join(_FORMS))

# Too eager to refuse a job by, but right for leaving a script's setting out with a note.
_SUSPECT_NAME = re.compile(
    r"(^|[-_])(token|passwd|key|apikey|credentials?|auth)$|secret|password", re.I
)
_SUSPECT_VALUE = re.compile(
    r"\b(hf_|sk-|gh[pousr]_|xox[bp]-)[\w-]{20}|\bAKIA[A-Z0-9]{16}|://[^/\s]*:[^/\s]*@"
    r"|[?&](\w*token|\w*key|sig|x-amz-signature)=",
    re.I,
)


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE.search(name))


def may_name_secret(name: str) -> bool:
    return bool(_SUSPECT_NAME.search(name[-100:]))


def may_hold_secret(value: str) -> bool:
    return any(pattern.search(value[:4096]) for pattern in (_SUSPECT_VALUE, _SECRET))


def secret_refusals(words_by_key: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a refusal for each key that seems to hold a secret, without quoting it."""
    return [
        f"{key} seems to hold a password or token, which would be written into the job's files. "
        "Export it in the shell that starts the job, and have the script read that variable"
        for key, words in words_by_key.items()
        if _SECRET.search(" ".join(words))
    ]
