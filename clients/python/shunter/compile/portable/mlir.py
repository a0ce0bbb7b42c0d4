"""Short forms of what the other files do with MLIR's Python bindings."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from iree.compiler import ir

# What these hold directly runs on the host.
HOST_PARENTS = ("util.func", "scf.for", "scf.if", "scf.while")


def parse(content: bytes) -> Any:
    """A module from text or bytecode, in a context of its own."""
    context = ir.Context()
    # JAX leaves hints for its partitioner, in a dialect that IREE lacks.
    context.allow_unregistered_dialects = True
    return ir.Module.parse(content, context)


def to_bytes(module: Any) -> bytes:
    content = io.BytesIO()
    module.operation.write_bytecode(content)
    return content.getvalue()


def inline_resources(module: Any) -> Any:
    """The module, with each constant's data in its attribute. Bytecode loses any that is not, once
    IREE has packed the constants together."""
    resource = ir.Attribute.parse("dense_resource<none> : tensor<i8>", ir.Context()).typeid
    constants = (op.attributes["value"] for op in within(module) if op.name == "arith.constant")
    if not any(each.typeid == resource for each in constants):
        return module
    code, _, resources = module.operation.get_asm(enable_debug_info=True).rpartition("\n{-#")
    # The first word of each is its alignment.
    data = dict(re.findall(r'^ +(.+): "0x[0-9A-F]{8}([0-9A-F]*)"', resources, re.MULTILINE))

    def inline(use: re.Match[str]) -> str:
        return f'dense<"0x{data[use[1]]}">' if use[1] in data else use[0]

    return parse(re.sub(r"dense_resource<(.+?)>", inline, code).encode())


def within(parent: Any) -> Iterator[Any]:
    """The operations at any depth, each before those that it holds. Any may be replaced."""
    for region in parent.operation.regions:
        for block in region.blocks:
            for op in [view.operation for view in block.operations]:
                inner = list(within(op))
                yield op
                yield from inner


def producer(value: Any) -> Any:
    """The operation that gives `value`, or None for a block's argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def make(name: str, kind: Any, *operands: Any, **attributes: Any) -> Any:
    """Adds an operation at the current insertion point, and returns its one result."""
    return ir.Operation.create(name, [kind], list(operands), attributes).result


def integer(kind: Any, value: int) -> Any:
    return make("arith.constant", kind, value=ir.IntegerAttr.get(kind, value))


def index(value: int) -> Any:
    return integer(ir.IndexType.get(), value)


def size(tensor: Any, axis: int) -> Any:
    return make("tensor.dim", ir.IndexType.get(), tensor, index(axis))


def compare(predicate: str, a: Any, b: Any) -> Any:
    code = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt").index(predicate)
    attribute = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), code)
    return make("arith.cmpi", ir.IntegerType.get_signless(1), a, b, predicate=attribute)


def generic(kind: Any, operands: Sequence[Any], maps: Sequence[Any], loops: Sequence[str]) -> Any:
    """A linalg.generic with no body yet. Its last operand is the result's starting value."""
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in maps]),
        "iterator_types": ir.ArrayAttr.get(
            [ir.Attribute.parse(f"#linalg.iterator_type<{loop}>") for loop in loops]
        ),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands) - 1, 1]),
    }
    return ir.Operation.create("linalg.generic", [kind], operands, attributes, regions=1).operation


def loops_in(axes: Any) -> list[int]:
    """Those that an indexing map uses as they are."""
    return [axis.position for axis in axes.results if isinstance(axis, ir.AffineDimExpr)]


def make_generic(op: Any, maps: Sequence[Any]) -> Any:
    """Replaces a linalg operation of one result by a linalg.generic with these maps."""
    kept = loops_in(maps[-1])
    loops = ["parallel" if loop in kept else "reduction" for loop in range(maps[-1].n_dims)]
    new = generic(op.result.type, list(op.operands), maps, loops)
    op.regions[0].blocks[0].append_to(new.regions[0])
    op.result.replace_all_uses_with(new.result)
    op.erase()
    return new


def require(holds: Any, message: str) -> None:
    """On the host, this becomes a requirement of the program."""
    ir.Operation.create("cf.assert", [], [holds], {"msg": ir.StringAttr.get(message)})


def symbol(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def place(location: object) -> str:
    """The node's name, or else the file and line, in a location's text. Empty if it has neither."""
    text = str(location)
    named = re.search(r'"((?:[^"\\]|\\.)+)"(?::(\d+))?', text)
    if named is None:
        return ""
    name = re.sub(r"\\([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), named[1])
    return name.rpartition("/")[2] + f":{named[2]}" if named[2] else name
