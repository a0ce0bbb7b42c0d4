"""Lets a generated kernel start while the commands before it are still running."""

import ast
from collections.abc import Set

_ADMIT = "tl.extra.cuda.gdc_launch_dependents()"
_AWAIT = "tl.extra.cuda.gdc_wait()"


def rewrite(source: str, weights: Set[str], buffers: Set[str]) -> str:
    """Makes the function at the end of `source` wait before it first uses one of `buffers`.

    Both sets hold pointer parameters. Plain loads of `weights` move ahead of the wait: nothing
    writes them, and they are the loads that miss the cache.
    """
    module = ast.parse(source)
    function = module.body[-1]
    assert isinstance(function, ast.FunctionDef)
    body = function.body
    first = next((i for i, line in enumerate(body) if _names(line, ast.Load) & buffers), 0)
    early, rest = body[:first], body[first:]
    assigned = [name for line in rest for name in _names(line, ast.Store)]
    late = []
    for line in rest:
        read = _names(line, ast.Load)
        movable = (
            isinstance(line, ast.Assign)
            and read & weights
            and read.isdisjoint({*buffers, *assigned})
            and all(assigned.count(name) == 1 for name in _names(line, ast.Store))
        )
        if movable:
            early.append(line)
        else:
            late.append(line)
    function.body = [*ast.parse(_ADMIT).body, *early, *ast.parse(_AWAIT).body, *late]
    return ast.unparse(module)


def _names(line: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(line) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}
