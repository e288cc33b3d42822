"""Exports a model to ONNX: export PLACE OUT EXPECTED. PLACE is what `locate` printed, and the others are folders."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .expected import save_expected
from .graphs import graphs_of
from .loading import load, save_companions
from .samples import most_tokens
from .tracing import make_traceable, save_graphs

_LONGEST_TEXT = 512


def _implied_options(model: Any) -> dict[str, Any]:
    if model.can_generate():
        return {"llm": True}
    bounds = {"sequence": min(most_tokens(model.config), _LONGEST_TEXT)} if model.main_input_name == "input_ids" else {}
    return {"dims": {"batch": 1}, "max_dims": bounds}


def main(place: str, out: str, expected: str) -> None:
    torch.set_grad_enabled(False)
    model, missing = load(located := json.loads(place))
    save_companions(model, located, Path(out))
    Path(out, "options.json").write_text(json.dumps(_implied_options(model)))
    torch.manual_seed(0)
    save_expected(model, Path(expected))
    make_traceable(model)
    if made_up := sorted(missing & save_graphs(model, graphs := graphs_of(model), Path(out))):
        raise ValueError(f"its files lack {len(made_up)} weights of {type(model).__name__}, such as {made_up[0]}.")
    np.savez(Path(expected, "empty_state.npz"), **graphs[-1].empty_state)


if __name__ == "__main__":
    main(*sys.argv[1:])
