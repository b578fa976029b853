"""This module gives every finding's stable code, its severity and its remedy."""

from nirflow.storage.model.document import Path, show_path
from nirflow.storage.model.findings import Finding, Severity

CODES: dict[str, tuple[Severity, str]] = {
    "unknown-type": ("warning", "It is carried, but other NIR tools will not load it."),
    "unknown-field": ("warning", "It is carried; move it into a node's metadata if other NIR tools should load it."),
    "missing-type": ("error", "Export the graph again, with no slash in a node's name."),
    "missing-field": ("error", "Export the graph again with this field."),
    "bad-field": ("error", "Correct the field where the graph is exported."),
    "bad-edges": ("error", "Give the edges as pairs of node names."),
    "dangling-edge": ("error", "Correct the name in the edge, or add the node."),
    "duplicate-edge": ("error", "Remove the repeat; tools disagree on whether it doubles the signal."),
    "no-input": ("warning", "Add an Input node."),
    "no-output": ("warning", "Add an Output node."),
    "backward-edge": ("warning", "Remove the edge, or put another node there."),
    "unreachable-node": ("warning", "Connect the node to an input, or remove it."),
    "dead-end": ("warning", "Connect the node to an output, or remove it."),
    "ambiguous-port": ("warning", "Give the subgraph one Input and one Output."),
    "shape-mismatch": ("error", "Correct the size of one of the two nodes, or the edge."),
    "extra-axis": ("error", "Export without the batch or time axis; NIR's shapes have neither."),
    "unknown-shape": ("warning", "Connect the node to one whose size is known."),
    "parameter-shape": ("error", "Give the parameter the expected shape."),
    "parameter-range": ("error", "Correct the parameter where the graph is exported."),
    "non-finite": ("error", "Look for a division by zero, or a simulation or training that diverged."),
    "infinite-threshold": ("warning", "Such a neuron never fires; if that is meant, a node without spikes says so."),
    "non-finite-tensor": ("warning", "Check that this is meant, as it is in a mask."),
    "missing-weight": ("error", "Export the model again; DeePMD-kit may load it as it is, and give wrong energies."),
    "layer-shape": ("error", "Export the model again, or undo the edit of its weights or settings."),
    "bad-dt": ("error", "Record the length of a step, in seconds."),
    "bad-duration": ("error", "Record the start and the end of the recording, in seconds."),
    "bad-neuron-count": ("error", "Record the number of neurons in the layer."),
    "bad-dtype": ("error", "Record indices as integers, and times as real numbers."),
    "sample-count": ("error", "Record all observables over the same samples."),
    "index-range": ("error", "Correct n_neurons or the index; only -1 marks padding."),
    "time-not-finite": ("error", "Give the event its time, or mark it as padding with the index -1."),
    "time-range": ("error", "Correct t_max or the unit of the times; binning with clip leaves such events out."),
    "time-order": ("warning", "nirflow does not mind, but tools that expect sorted events do."),
    "padding-inside": ("warning", "nirflow skips it, but tools that stop at the first -1 lose events."),
    "padding-time": ("warning", "Pad times with infinity; tools that look only at times take these for events."),
    "coarse-time": ("warning", "Events near an edge may be a step off; use a larger dt, or a wider type for times."),
    "clock-drift": ("warning", "Convert again with --dt if these are a simulator's steps."),
    "not-in-graph": ("error", "Use the graph that this was recorded from, or correct the node's name."),
    "neuron-mismatch": ("error", "Use the graph that this was recorded from, or record all the node's neurons."),
    "left-out": ("warning", "Keep the original if you need this."),
    "assumed": ("warning", "Give the option if that is not right."),
    "option-unused": ("warning", "The file is read without it; drop it unless other files need it."),
    "column-length": ("error", "Give the column one row for each sample, or for each neuron."),
    "left-behind": ("warning", "It is not in the result; select from it yourself if you need it."),
    "stage-unused": ("warning", "Check the pattern against what `nirflow inspect` lists."),
}


def finding(code: str, path: Path, message: str, count: int = 1) -> Finding:
    severity, remedy = CODES[code]
    return Finding(severity, code, show_path(path), message, remedy, count)
