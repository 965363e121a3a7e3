"""Finds attributes that mypy still takes for narrowed after a call that could have changed them.

Plain Python does not care. mypyc trusts the narrowing: it raises TypeError if the value has
changed, or drops the branch. Read such an attribute into a local variable, or through a function.
"""

import sys
from pathlib import Path

from mypy import build, nodes, types
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

SOURCE = Path("proxy")
PARTS = ("protocol/*.py", "session/*.py", "sql/*.py", "policy/*.py", "net/flow.py", "net/relay.py")


def dotted(node):
    if isinstance(node, nodes.MemberExpr):
        return f"{dotted(node.expr)}.{node.name}"
    return node.name if isinstance(node, nodes.NameExpr) else "?"


def is_narrowed(node, inferred):
    owner = types.get_proper_type(inferred.get(node.expr))
    found = types.get_proper_type(inferred.get(node))
    if not isinstance(owner, types.Instance) or found is None:
        return False
    declared = owner.type.get(node.name)
    if declared is None or not isinstance(declared.node, nodes.Var) or declared.node.is_property:
        return False
    wide = types.get_proper_type(declared.type)
    return isinstance(wide, types.UnionType) and not isinstance(found, types.UnionType)


def functions(tree):
    for node in tree.defs:
        for each in node.defs.body if isinstance(node, nodes.ClassDef) else [node]:
            if isinstance(each, nodes.FuncDef):
                yield each


def suspects(function, inferred):
    """Reads with a call since the last mention, which is passed the attribute's owner."""
    expressions = get_subexpressions(function)
    members = [node for node in expressions if isinstance(node, nodes.MemberExpr)]
    calls = [node for node in expressions if isinstance(node, nodes.CallExpr)]
    for node in members:
        if not is_narrowed(node, inferred):
            continue
        here, name, owner = (node.line, node.column), dotted(node), dotted(node.expr)
        mentions = [(m.line, m.column) for m in members if dotted(m) == name]
        last = max((place for place in mentions if place < here), default=here)
        for call in calls:
            receiver = call.callee.expr if isinstance(call.callee, nodes.MemberExpr) else None
            passed = owner in map(dotted, [*call.args, receiver])
            if passed and last < (call.end_line, call.end_column) <= here:
                yield node
                break


def main():
    paths = [path for part in PARTS for path in sorted(SOURCE.glob(f"pgdeadline/{part}"))]
    options = Options()
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental, options.mypy_path = False, [str(SOURCE)]
    names = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
        for path in paths
        if path.stem != "__init__"
    }
    result = build.build([build.BuildSource(str(p), name) for name, p in names.items()], options)
    found = [
        f"{path}:{node.line}: {dotted(node)} is narrowed across a call"
        for name, path in names.items()
        for function in functions(result.files[name])
        for node in suspects(function, result.types)
    ]
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
