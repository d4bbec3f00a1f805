"""Run a graph's nodes in order, and its recurrent layers once for each time step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from darkpy.backends.torch.operations import FUNCTIONS, Function
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value
from darkpy.graph.ops import Parameter

States = dict[tuple[int, str], Tensor]  # of each `Delay`, by layer and name; zeros if absent
Fetch = Callable[[Parameter, torch.dtype], Tensor]


class Evaluator:
    """It is also the `operations.Context` of the functions that it calls."""

    def __init__(
        self, graph: Graph, fetch: Fetch, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        """Convolutions multiply in `dtype`."""
        self.graph, self.device, self.batch = graph, device, 0
        self._fetch, self._dtype = fetch, dtype
        self._tables: dict[Value, list[Tensor]] = {}

    def parameter(self, parameter: Parameter, dtype: torch.dtype) -> Tensor:
        return self._fetch(parameter, dtype)

    def arithmetic(self, node: Node[Any]) -> torch.dtype:
        """A head's own convolution keeps float32, since rounding there moves the boxes."""
        return torch.float32 if node.output in self.graph.outputs else self._dtype

    def tables(self, node: Node[Any], make: Callable[[], list[np.ndarray]]) -> list[Tensor]:
        if node.output not in self._tables:
            self._tables[node.output] = [torch.from_numpy(a).to(self.device) for a in make()]
        return self._tables[node.output]

    def run(
        self,
        images: Tensor,
        time_steps: int,
        states: States,
        functions: Mapping[type, Function] = FUNCTIONS,
    ) -> list[Tensor]:
        """The graph's outputs. `states` is left with the tensors of the last time step."""
        self.batch = images.shape[0]
        values, unread = {self.graph.input: images}, self.graph.readers()

        def release_inputs(node: Node) -> None:
            unread.subtract(node.inputs)
            for value in node.inputs:
                if not unread[value]:
                    values.pop(value, None)

        for nodes in self.graph.segments():
            if isinstance(nodes[0].op, ops.Delay):
                history = self._over_time(nodes, values, time_steps, states, functions)
                for node in nodes:
                    release_inputs(node)
                for value in (node.output for node in nodes if unread[node.output]):
                    values[value] = torch.cat([now[value] for now in history])
                continue
            for node in nodes:
                inputs = (values[value] for value in node.inputs)
                values[node.output] = functions[type(node.op)](self, node, *inputs)
                release_inputs(node)
        return [values[value] for value in self.graph.outputs]

    def _over_time(
        self,
        nodes: list[Node],
        earlier: dict[Value, Tensor],
        time_steps: int,
        states: States,
        functions: Mapping[type, Function],
    ) -> list[dict[Value, Tensor]]:
        """Each time step's values. The `earlier` ones hold all time steps, one after another."""
        sequences = self.batch // time_steps
        read = {value for node in nodes for value in node.inputs if value in earlier}
        pieces = {value: earlier[value].split(sequences) for value in read}
        history = []
        for step in range(time_steps):
            now = {value: pieces[value][step] for value in read}
            carried: States = {}
            for node in nodes:
                inputs = [now[value] for value in node.inputs]
                if isinstance(node.op, ops.Carry):
                    carried[node.layer, node.op.name] = inputs[0]
                elif not isinstance(node.op, ops.Delay):
                    now[node.output] = functions[type(node.op)](self, node, *inputs)
                elif (node.layer, node.op.name) in states:
                    now[node.output] = states[node.layer, node.op.name]
                else:
                    shape = sequences, *node.output.shape
                    now[node.output] = torch.zeros(shape, device=self.device)
            states.update(carried)
            history.append(now)
        return history
