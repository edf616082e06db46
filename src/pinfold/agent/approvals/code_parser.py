"""This module finds the commands and paths that a notebook cell names, without running it."""

import ast
import re
import shlex
import warnings
from collections.abc import Container

from pinfold.agent.approvals import shell_parser
from pinfold.agent.approvals.shell_parser import ParsedLine

_SHELL_CELL = re.compile(r"\s*%%(bash|sh|script|system|sx|!)(?!\w)")
_BARE_MAGIC = re.compile(
    r"\s*(?=(?:cat|cp|less|more|mv|rm|rmdir|mkdir|ls|pycat|load|run|sx|system) +[^\s=(][^\n]*\s*\Z)"
)
_ESCAPE = re.compile(r"(?m)^([ \t]*)(?:\w[\w, ]*= *)?(!(?!=)|%+(?=[a-z]))((?:.*\\\n)*.*)")
_MAGIC_OF_PYTHON = re.compile(r"(?:time|timeit|prun)\b *")
_MAGIC_OF_SHELL = re.compile(r"^(?:system|sx) |^!")
_MODULES = {"os", "subprocess", "sp", "asyncio"}
_RUNNERS = {
    *("system", "popen", "run", "call", "check_call", "check_output", "Popen", "getoutput"),
    *("getstatusoutput", "create_subprocess_shell"),
}
_PATH = re.compile(r"[^\n\0]{1,4096}")


def parse(code: str) -> ParsedLine:
    """Read a cell as the line of shell that would do the same: `python`, and what it runs."""
    cell = ParsedLine(commands=[["python"], ["python3"]])
    scripts: list[str] = []
    if magic := _SHELL_CELL.match(code):
        options, _, body = code[magic.end() :].partition("\n")
        scripts.append(body)
        if options.strip():
            scripts.append(
                options if magic[1] in ("script", "system", "sx", "!") else f"sh {options}"
            )
    elif _BARE_MAGIC.match(code):
        # IPython runs such a line as a command, though `rm -r /a` and `cat .env` are Python too.
        scripts.append(_MAGIC_OF_SHELL.sub("", code.strip()))
    elif tree := _tree(code) or _tree(_without_escapes(code, scripts)):
        aliases = (each for each in ast.walk(tree) if isinstance(each, ast.alias))
        modules = _MODULES | {each.asname for each in aliases if each.name in _MODULES}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                scripts += _scripts_of(node, modules)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                cell.words += [node.value] if _PATH.fullmatch(node.value) else []
    else:
        cell.opaque = True
    for line in map(shell_parser.parse, scripts):
        cell.commands += line.commands
        cell.words += line.words
        cell.opaque |= line.opaque
    return cell


def _tree(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _without_escapes(code: str, scripts: list[str]) -> str:
    """Move IPython's `!` and `%` lines to `scripts`. Magics such as `%rm` are their commands."""

    def replace(found: re.Match[str]) -> str:
        indent, mark, rest = found.groups()
        if mark != "!" and (magic := _MAGIC_OF_PYTHON.match(rest)):
            return indent + rest[magic.end() :]
        scripts.append(_MAGIC_OF_SHELL.sub("", rest))
        return f"{indent}pass"

    return _ESCAPE.sub(replace, code)


def _scripts_of(call: ast.Call, modules: Container[str | None]) -> list[str]:
    match call.func:
        case ast.Name(id="rmtree") | ast.Attribute(attr="rmtree"):
            return [shlex.join(["rm", "-r", *map(_text, call.args[:1])])]
        case ast.Name(id=name) if name in _RUNNERS:
            pass
        case ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")), attr=name):
            if name not in _RUNNERS:
                return []
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in modules:
            if name not in _RUNNERS or (module, name) == ("asyncio", "run"):
                return []
        case _:
            return []
    match [*call.args, *(each.value for each in call.keywords if each.arg == "args")]:
        case [ast.List(elts=words) | ast.Tuple(elts=words), *_]:
            return [shlex.join(map(_text, words))]
        case [ast.Call(func=ast.Attribute(value=line, attr="split"), args=[]), *_] | [line, *_]:
            return [_text(line)]
    return []


def _text(node: ast.expr) -> str:
    """Return a string's text, with a variable of the shell for each part that is not known."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(_text, parts))
        case ast.BinOp(left=ast.Constant(value=str(text))):
            return text + "${unknown}"
    return "${unknown}"
