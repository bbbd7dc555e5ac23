"""The table of export formats. A new format is a row in `FORMATS`, and a function that writes it.

A writer imports what it needs when it is called, so that the command line can read the table
without torch or ray. `exporting.py` calls it, and checks the file before that gets its name.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rllib_ckpt.storage.names import KEY

if TYPE_CHECKING:
    from rllib_ckpt.serving.export.program import Program

ONNX_OPSET = 18  # torch's default changes between its releases


class Format(NamedTuple):
    """One way to export a policy.

    Attributes:
        holds: A "program" goes from raw observation to env action, and has a reader in
            `serving/exported.py`. For "weights", `write(weights, file)` returns those that it
            reads back. A "checkpoint" is a folder, whose files `plain.py` rewrites.
        packages: Those of the `export` extra that it needs.
        by_name: Whether each leaf of a Dict observation is an input of its own.
        notes: What the user is told about each such file.
    """

    holds: Literal["program", "weights", "checkpoint"]
    write: Callable[..., Any] | None = None
    packages: tuple[str, ...] = ()
    by_name: bool = False
    notes: tuple[str, ...] = ()


def _write_onnx(program: "Program", description: str, file: Path) -> None:
    import torch

    names: Any = {"input_names": program.input_names, "output_names": program.output_names}
    with program.explaining():  # an operation that ONNX lacks
        made = program.export()
        converted: Any = torch.onnx.export(made, opset_version=ONNX_OPSET, verbose=False, **names)
        graph = converted.model.graph
        for value in (outer := [*graph.inputs, *graph.outputs]):
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
        for value in [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
            if value.name in program.names.values() and value not in outer:
                value.name += "/inner"
        for node in graph:
            node.metadata_props.clear()  # the conversion's own stack traces
            if program.is_float32 and any(str(each.dtype) == "DOUBLE" for each in node.outputs):
                raise TypeError(f"its {node.op_type} needs float64")
    converted.model.metadata_props[KEY] = description
    converted.save(file, external_data=False)


def _write_pt2(program: "Program", description: str, file: Path) -> None:
    import torch
    import tree

    made = program.export()
    # The file holds them, and they may be the user's data.
    made.example_inputs = tree.map_structure(torch.zeros_like, made.example_inputs)
    torch.export.save(made, file, extra_files={KEY: description})


def _write_safetensors(weights: dict[str, Any], file: Path) -> dict[str, Any]:
    import safetensors.torch

    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    return safetensors.torch.load_file(file)


# By name, which is also the ending of a file.
FORMATS = {
    "onnx": Format(
        "program",
        _write_onnx,
        packages=("onnx", "onnxscript", "onnxruntime"),
        by_name=True,
        notes=(f"ONNX opset {ONNX_OPSET}.",),
    ),
    "pt2": Format("program", _write_pt2),
    "safetensors": Format("weights", _write_safetensors, packages=("safetensors",)),
    "rllib": Format("checkpoint"),
}
# Those that can apply the statistics of wrappers, and give details.
PROGRAMS = " or ".join(name for name, each in FORMATS.items() if each.holds == "program")
