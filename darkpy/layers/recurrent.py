"""[rnn], [crnn], [gru], [lstm], [conv_lstm] and [history].

As in Darknet, U acts on the input, W on the state and V on the cell. What depends only on the
input comes before the first `Delay`, and so runs on all time steps at once.
"""

from dataclasses import replace

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers import blocks
from darkpy.layers.activations import ACTIVATIONS, apply_named
from darkpy.layers.builder import Builder, Stored
from darkpy.layers.windows import Window

SIGMOID = ops.Activation("logistic")


class Cell:
    """Builds a recurrent layer's blocks, which are connected or convolutional."""

    def __init__(self, section: Section, net: Builder, convolutional: bool) -> None:
        section.refuse("numload")
        self.section, self.net, self.convolutional = section, net, convolutional
        self.x = net.previous(section) if convolutional else net.flatten(net.previous(section))
        self.windows, self.groups = [Window(1, size=1, stride=1, before=0, after=0)] * 2, 1
        self.entries: dict[str, list[Stored]] = {}
        if convolutional:
            padded = "hidden_filters" in section.options or "output_filters" in section.options
            self.windows = blocks.kernel_windows(section, self.x.shape, size=3, pad=padded)
            self.groups = max(1, section.integer("groups", 1))
            if any(window.outputs != window.inputs for window in self.windows):
                raise section.error("size", "must keep the map's size; use pad=1 and stride=1")

    def shape(self, channels: int) -> Shape:
        return self.x.shape._replace(channels=channels)

    def blocks(self, names: str, x: Value, filters: int, activation: str = "linear") -> Value:
        """Blocks that read the same input, side by side. Ungrouped ones are one product."""
        section, net, parts = self.section, self.net, names.split()
        if self.groups > 1 and parts[1:]:
            return net.concat(*(self.blocks(name, x, filters, activation) for name in parts))
        sizes = x.shape.channels, filters * len(parts), self.groups
        op = blocks.convolution_over(section, net, self.windows, *sizes, "".join(parts))
        block = blocks.new_block(section, net, op)
        if self.convolutional:
            block, x = blocks.binarised(section, net, block, x)
        for index, name in enumerate(parts):
            rows = range(index * filters, (index + 1) * filters)
            self.entries[name] = block.stored(section, not self.convolutional, rows)
        return apply_named(net, block.apply(net, x, self.shape(sizes[1])), activation)

    def delay(self, name: str, channels: int) -> Value:
        return self.net.emit(ops.Delay(name), shape=self.shape(channels))

    def carry(self, name: str, value: Value) -> None:
        self.net.emit(ops.Carry(name), value)

    def store(self, order: str, pjreddie_order: str = "") -> None:
        def entries(names: str) -> list[Stored]:
            return [entry for name in names.split() for entry in self.entries.get(name, [])]

        self.net.stored += entries(order)
        if pjreddie_order:
            self.net.pjreddie_orders[self.net.index] = entries(pjreddie_order)


def rnn(section: Section, net: Builder) -> Value:
    cell = Cell(section, net, convolutional=section.name == "crnn")
    outputs = section.integer("output", section.integer("output_filters", 1, 1), 1)
    usual = section.integer("hidden_filters", 1, 1) if cell.convolutional else outputs
    hidden = section.integer("hidden", usual, 1)
    activation = section.choice("activation", "logistic", ACTIVATIONS)
    own = (activation, "logistic", "loggy")[section.integer("logistic", 0, 0, 2)]
    fed = cell.blocks("input", cell.x, hidden, activation)
    before = cell.delay("h", hidden)
    state = net.emit(ops.Add(), cell.blocks("self", before, hidden, own), fed)
    if section.flag("shortcut"):
        state = net.emit(ops.Add(), state, before)
    cell.carry("h", state)
    y = cell.blocks("output", state, outputs, activation)
    cell.store("input self output")
    return y


def gru(section: Section, net: Builder) -> Value:
    cell, outputs = Cell(section, net, convolutional=False), section.integer("output", 1, 1)
    fed = cell.blocks("Uz Ur Uh", cell.x, outputs)
    fed_gates, fed_candidate = (
        net.take(fed, Shape(2 * outputs)),
        net.take(fed, Shape(outputs), 2 * outputs),
    )
    before = cell.delay("h", outputs)
    gates = net.emit(ops.Add(), cell.blocks("Wz Wr", before, outputs), fed_gates)
    update, reset = net.split(net.emit(SIGMOID, gates), 2)
    if section.flag("reset_after"):
        recalled = net.emit(ops.Multiply(), reset, cell.blocks("Wh", before, outputs))
    else:
        recalled = cell.blocks("Wh", net.emit(ops.Multiply(), reset, before), outputs)
    squash = "tanh" if section.flag("tanh") else "logistic"
    candidate = apply_named(net, net.emit(ops.Add(), recalled, fed_candidate), squash)
    kept = net.emit(ops.Multiply(), update, net.emit(ops.Add(beta=-1), before, candidate))
    state = net.emit(ops.Add(), kept, candidate)
    cell.carry("h", state)
    cell.store("Uz Ur Uh Wz Wr Wh", "Wz Wr Wh Uz Ur Uh")
    return state


def lstm(section: Section, net: Builder) -> Value:
    cell, outputs = Cell(section, net, convolutional=False), section.integer("output", 1, 1)
    fed = cell.blocks("Uf Ui Uo Ug", cell.x, outputs)
    state, memory = (cell.delay(name, outputs) for name in "hc")
    sums = net.emit(ops.Add(), cell.blocks("Wf Wi Wo Wg", state, outputs), fed)
    forget, admit, emit = net.split(net.emit(SIGMOID, net.take(sums, Shape(3 * outputs))), 3)
    memory = _remember(
        net, memory, forget, admit, net.take(sums, Shape(outputs), 3 * outputs), "tanh"
    )
    state = net.emit(ops.Multiply(), emit, apply_named(net, memory, "tanh"))
    cell.carry("h", state)
    cell.carry("c", memory)
    cell.store("Wf Wi Wg Wo Uf Ui Ug Uo", "Wi Wf Wo Wg Ui Uf Uo Ug")
    return state


def _remember(
    net: Builder, memory: Value, forget: Value, admit: Value, news: Value, squash: str
) -> Value:
    admitted = net.emit(ops.Multiply(), admit, apply_named(net, news, squash))
    return net.emit(ops.Add(), net.emit(ops.Multiply(), forget, memory), admitted)


def conv_lstm(section: Section, net: Builder) -> Value:
    cell, outputs = Cell(section, net, convolutional=True), section.integer("output", 1, 1)
    section.asked.add("time_normalizer")  # scales Darknet's inexact gradients; ours are exact
    inner = section.choice("activation", "linear", ACTIVATIONS)
    squash = section.choice("lstm_activation", "tanh", ACTIVATIONS)
    bottleneck, peephole = section.flag("bottleneck"), section.flag("peephole")
    fed = None if bottleneck else cell.blocks("Uf Ui Uo Ug", cell.x, outputs, inner)
    state, memory = (cell.delay(name, outputs) for name in "hc")
    if fed:
        sums = net.emit(ops.Add(), cell.blocks("Wf Wi Wo Wg", state, outputs, inner), fed)
    else:
        neck = apply_named(
            net, cell.blocks("Wf", net.concat(state, cell.x), outputs, inner), squash
        )
        sums = cell.blocks("Uf Ui Uo Ug", neck, outputs, inner)
    gates = net.take(sums, cell.shape(2 * outputs))
    emit, news = (net.take(sums, cell.shape(outputs), part * outputs) for part in (2, 3))
    if peephole:
        gates = net.emit(ops.Add(), cell.blocks("Vf Vi", memory, outputs, inner), gates)
    forget, admit = net.split(net.emit(SIGMOID, gates), 2)
    memory = _remember(net, memory, forget, admit, news, squash)
    if peephole:
        emit = net.emit(ops.Add(), cell.blocks("Vo", memory, outputs, inner), emit)
    y = state = net.emit(ops.Multiply(), net.emit(SIGMOID, emit), apply_named(net, memory, squash))
    if limit := section.integer("state_constrain", 32 * net.time_steps):
        bounded = net.emit(ops.Activation("hardtan", gain=1 / limit), memory)
        memory = net.emit(replace(ops.LINEAR, gain=limit), bounded)
    cell.carry("h", state)
    cell.carry("c", memory)
    if bottleneck and section.flag("shortcut") and outputs > 1:
        half = net.take(neck, cell.shape(outputs // 2))
        y = net.emit(ops.Add(), y, net.emit(ops.Spread(), half, shape=y.shape))
    cell.store("Vf Vi Vo Wf Wi Wg Wo Uf Ui Ug Uo")
    return y


def history(section: Section, net: Builder) -> Value:
    x, count = net.previous(section), section.integer("history_size", 4, 1, 1024)
    frames = [x, *(net.emit(ops.Delay(str(age)), shape=x.shape) for age in range(1, count))]
    for age in range(1, count):
        net.emit(ops.Carry(str(age)), frames[age - 1])
    return net.concat(*frames)
