"""Products of matrices that are both results of earlier layers."""

from darkpy.backends.cpu import moves
from darkpy.backends.cpu.constants import zeros
from darkpy.backends.cpu.convolution.parts import Store, multiply
from darkpy.backends.cpu.moves import BLEND
from darkpy.backends.cpu.parameters import panel_layout
from darkpy.backends.cpu.plan import Plan
from darkpy.backends.cpu.program import Call, kernel
from darkpy.backends.cpu.views import ALL, Span, View, blocks, ceil_div, product, round_up, split

CHANNEL_PRODUCTS = kernel("matrices", "channel_products")
LARGEST_LANEWISE = 100  # the side from which the micro-kernel is worth transposing for


def turned(view: View, flip: bool = True) -> View:
    return view.transpose(0, 2, 1, 3) if flip else view


def matrix_product(plan: Plan, out: View, a: View, b: View, accumulate: bool = False) -> None:
    """Of maps [images, rows, columns, channels], any of them `turned`."""
    images, rows, columns, channels = out.shape
    if 2 * channels < plan.lanes or min(rows, columns, a.shape[2]) > LARGEST_LANEWISE:
        operands = [View.new("arena", images, channels, *view.shape[1:3]) for view in (out, a, b)]
        for planes, view in zip(operands[1:], (a, b), strict=True):
            moves.transpose(plan.steps, planes.transpose(0, 2, 1, 3), view)
        _plane_products(plan, *operands)
        result = View.new("arena", *out.shape) if accumulate else out
        moves.transpose(plan.steps, result, operands[0].transpose(0, 2, 1, 3))
        if accumulate:
            moves.copy(plan.steps, out, result, accumulate=True)
        return
    runs = blocks(channels, 16)
    strips = split(rows, ceil_div(2 * plan.threads, images * len(runs.start)), 4)
    (_, run, strip), (image, *_) = product(blocks(images, 1), runs, strips)
    # Side by side, b's vectors do not crowd into a few cache sets.
    packed = View.new("scratch", 1, *b.shape[1:3], 16).at(ALL, ALL, ALL, Span(0, run.size))
    pack = Call(BLEND, (packed, b.at(image, None, ALL, ALL, run), zeros(*packed.shape), 1.0, 0.0))
    views = out.at(image, strip, ALL, run), a.at(image, strip, ALL, run), packed.at(0)
    plan.step("matrix product", [pack, Call(CHANNEL_PRODUCTS, (*views, accumulate))], len(image))


def _plane_products(plan: Plan, out: View, a: View, b: View) -> None:
    """Of [images, matrices, rows, columns]."""
    images, matrices, rows, columns = out.shape
    parts = ceil_div(
        plan.tasks.parts(images * matrices * rows * columns * (1 + a.shape[3] // 16)), images
    )
    cuts = split(matrices, parts), split(rows, ceil_div(parts, matrices), 6)
    (_, run, strip, panel), (image, *_, index) = product(
        blocks(images, 1), *cuts, blocks(columns, panel_layout(columns)[1])
    )
    vectors = Span(panel.start, round_up(panel.size, plan.lanes))
    store = Store.plain(out.at(image, run, strip, panel))
    call = multiply(plan, store, a.at(image, run, strip), 1, b.at(image, run, None, ALL, vectors))
    plan.step("matrix product", [call], index == 0)
