"""Runs where OpenFL is installed: reads one call a line, as JSON, and answers it on a line."""

import contextlib
import json
import sys

import numpy as np
from openfl import pipelines
from openfl.protocols import utils


def decode(pipeline, pbuf, npz):
    model = utils.load_proto(pbuf)
    tensors, round_number = utils.deconstruct_model_proto(model, pipeline)
    np.savez(npz, **tensors)
    return {"round": round_number, "tags": [list(tensor.tags) for tensor in model.tensors]}


def encode(pipeline, pbuf, npz):
    np.random.seed(0)
    utils.dump_proto(utils.construct_model_proto(dict(np.load(npz)), 7, pipeline), pbuf)


if __name__ == "__main__":
    for line in sys.stdin:
        action, name, options, *paths = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            answer = {"decode": decode, "encode": encode}[action](getattr(pipelines, name)(**options), *paths)
        print(json.dumps(answer), flush=True)
