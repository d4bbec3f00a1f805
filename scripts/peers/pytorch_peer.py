"""PyTorch as a careful user would run a Darknet detector on a card. It uses nothing of darkpy's."""

import cv2
import engines
import netdesc
import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Peer:
    """Channels last, half precision and tuned cuDNN; if `compiled`, fused and in CUDA graphs."""

    def __init__(self, cfg, weights, device, compiled):
        self.cfg, self.weights, self.device, self.compiled = cfg, weights, device, compiled
        self.shape, self.nodes = netdesc.describe(cfg)
        self.on_card = device.type != "cpu"
        self.dtype = torch.float16 if self.on_card else torch.float32
        torch.backends.cudnn.benchmark = True

    def compile(self, function):
        if not self.compiled:
            return function
        torch.compiler.reset()  # or the earlier networks would use up its recompilations
        return torch.compile(function, mode="reduce-overhead", dynamic=False)

    def folded(self):
        net = engines.torch_module(self.cfg)
        netdesc.read_folded_weights(self.nodes, self.weights)
        for index, node in enumerate(self.nodes):
            if node.kind != "convolutional":
                continue
            block = net.blocks[index]
            conv = net.blocks[index] = block[0] if isinstance(block, nn.Sequential) else block
            conv.weight, conv.bias = (nn.Parameter(torch.tensor(node.params[k])) for k in "wb")
        return net.to(self.device, self.dtype, memory_format=torch.channels_last).eval()

    def forward(self):
        """A function from a NumPy batch to the heads' maps in NumPy."""
        net = self.compile(self.folded())

        @torch.no_grad()
        def run(x):
            x = torch.from_numpy(x).to(self.device)
            maps = net(x.to(self.dtype, memory_format=torch.channels_last))
            return [y.float().cpu().numpy() for y in maps]

        return run

    def detector(self, thresh=0.25, nms=0.45):
        """A function from a photo's path to the rows (left, top, width, height, score, class)."""
        net, heads = self.folded(), [node for node in self.nodes if node.kind == "yolo"]
        decoders = [self.decoder(head) for head in heads]

        @self.compile
        def boxes_and_scores(x):
            pairs = zip(decoders, net(x), strict=True)
            return torch.cat([decode(raw.float()) for decode, raw in pairs])

        @torch.no_grad()
        def run(path):
            x = torch.from_numpy(cv2.imread(str(path))).to(self.device)
            x = x.permute(2, 0, 1)[None].flip(1).to(self.dtype) / 255
            x = functional.interpolate(x, self.shape[1:], mode="bilinear", align_corners=True)
            table = boxes_and_scores(x.contiguous(memory_format=torch.channels_last))
            slots, classes = (table[:, 4:] > thresh).nonzero(as_tuple=True)
            columns = table[slots, :4], table[slots, 4 + classes, None], classes[:, None]
            rows = torch.cat(columns, 1).cpu().numpy()
            classes = rows[:, 5].astype(np.int32)
            return rows[list(cv2.dnn.NMSBoxesBatched(rows[:, :4], rows[:, 4], classes, 0, nms))]

        return run

    def decoder(self, head):
        """Gives [slots, (left, top, width, height, scores...)], in the network's pixels."""
        anchors = np.array(head.opts["anchors"].split(","), np.float32).reshape(-1, 2)
        anchors = torch.tensor(anchors[[int(i) for i in head.opts["mask"].split(",")]])
        anchors, zoom = anchors.to(self.device), float(head.opts.get("scale_x_y", 1))
        _, rows, columns = head.shape
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        cells, stride = cells[:, None].to(self.device), self.shape[2] / columns

        def decode(raw):
            slots = raw[0].permute(1, 2, 0).reshape(rows * columns, len(anchors), -1)
            centres = ((slots[..., :2].sigmoid() - 0.5) * zoom + 0.5 + cells) * stride
            sizes = slots[..., 2:4].exp() * anchors
            scores = slots[..., 4:5].sigmoid() * slots[..., 5:].sigmoid()
            return torch.cat([centres - sizes / 2, sizes, scores], 2).flatten(0, 1)

        return decode

    def training_step(self, batch):
        """Forward, a stand-in loss, backward and SGD, on a batch that is already on the device."""
        net = engines.torch_module(self.cfg).to(self.device, memory_format=torch.channels_last)
        optimiser = torch.optim.SGD(net.parameters(), 1e-5, 0.9, weight_decay=5e-4, fused=True)
        x = torch.rand(batch, *self.shape, device=self.device)
        x, net = x.contiguous(memory_format=torch.channels_last), self.compile(net)

        def step():
            optimiser.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_card):
                loss = sum(y.float().square().mean() for y in net(x))
            loss.backward()
            optimiser.step()
            loss.item()  # waits for the device

        return step
