"""An encoder for `Frames` that costs nothing."""

from torch import nn


class Corner(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, pictures):
        return self.layer(pictures[..., :4, :4].flatten(1).float())
