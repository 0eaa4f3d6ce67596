"""Recurrent cores whose whole state is one vector, so that it can be stored beside a step."""

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """An LSTM or a GRU that forgets everything at the start of an episode.

    Written out in plain operations, which compile, capture and export alike. The inputs of all steps are
    projected at once, so only the state's own product is left in the loop.
    """

    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__()
        self.lstm = kind == "lstm"
        self.width = width
        self.state_size = 2 * width if self.lstm else width
        gates = (4 if self.lstm else 3) * width
        self.from_input = nn.Linear(inputs, gates)
        self.from_state = nn.Linear(width, gates)
        with torch.no_grad():
            self.from_input.bias[width : 2 * width] += 1  # so that the forget or update gate first keeps the state

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """inputs [B, L, inputs], state [B, state_size], first [B, L] -> outputs [B, L, width], state."""
        outputs = []
        for projected, begins in zip(self.from_input(inputs).unbind(1), first.unbind(1), strict=True):
            state = torch.where(begins[:, None], 0, state)
            state = self._lstm(projected, state) if self.lstm else self._gru(projected, state)
            outputs.append(state[:, : self.width])
        return torch.stack(outputs, dim=1), state

    def _lstm(self, projected: Tensor, state: Tensor) -> Tensor:
        hidden, cell = state.chunk(2, dim=-1)
        input_gate, forget_gate, candidate, output_gate = (projected + self.from_state(hidden)).chunk(4, dim=-1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], dim=-1)

    def _gru(self, projected: Tensor, state: Tensor) -> Tensor:
        reset, update, candidate = projected.chunk(3, dim=-1)
        state_reset, state_update, state_candidate = self.from_state(state).chunk(3, dim=-1)
        candidate = (candidate + (reset + state_reset).sigmoid() * state_candidate).tanh()
        return torch.lerp(candidate, state, (update + state_update).sigmoid())
