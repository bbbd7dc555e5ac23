"""The table of export formats. A new format is a row in `FORMATS`, and a function that writes it.

A writer imports what it needs when it is called, so that the command line can read the table
without torch or ray. `exporting.py` calls it, and checks the file before that gets its name.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from rllib_ckpt.serving.export.program import Program, Runner

ONNX_OPSET = 18  # torch's default changes between its releases


class Format(NamedTuple):
    """One way to export a policy.

    Attributes:
        holds: A "program" goes from raw observation to env action, and `write(program, file)`
            returns a `Runner` of the file. For "weights", `write(weights, file)` returns those
            that it reads back. A "checkpoint" is a folder, whose files `plain.py` rewrites.
        packages: Those of the `export` extra that it needs.
        by_name: Whether each leaf of a Dict observation is an input of its own.
        notes: What the user is told about each such file.
    """

    holds: Literal["program", "weights", "checkpoint"]
    write: Callable[[Any, Path], Any] | None = None
    packages: tuple[str, ...] = ()
    by_name: bool = False
    notes: tuple[str, ...] = ()


def _write_onnx(program: "Program", file: Path) -> "Runner":
    import onnxruntime
    import torch

    exported = program.export()
    try:
        converted: Any = torch.onnx.export(
            exported,
            input_names=program.input_names,
            output_names=program.output_names,
            opset_version=ONNX_OPSET,
            verbose=False,
        )
        for value in [*converted.model.graph.inputs, *converted.model.graph.outputs]:
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
        for node in converted.model.graph:
            node.metadata_props.clear()  # the conversion's own stack traces
        converted.save(file, external_data=False)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    except OSError:
        raise
    except Exception as error:  # an operation that ONNX or its runtime lacks
        raise program.refusal(error.__cause__ or error) from error
    return lambda inputs: session.run(None, dict(zip(program.input_names, inputs, strict=True)))


def _write_pt2(program: "Program", file: Path) -> "Runner":
    import torch
    import tree

    torch.export.save(program.export(), file)
    module = torch.export.load(file).module()

    def run(inputs: list[Any]) -> list[Any]:
        with torch.no_grad():
            outputs = module(*tree.unflatten_as(program.example, list(map(torch.tensor, inputs))))
        return [output.numpy() for output in tree.flatten(outputs)]

    return run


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
